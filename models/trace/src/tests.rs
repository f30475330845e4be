//! Seeded properties of the format.

use crate::*;
use dynopt_optimizer::{Addr, Memory, Module};
use fastrand::Rng;

const BOTH: [Compression; 2] = [Compression::None, Compression::Packed];
const CODE: [u8; 64] = [0x90; 64];

fn block(start: u64, size: usize) -> Event<'static> {
    Event::Block(Block { start: Addr(start), instructions: size as u32, bytes: &CODE[..size] })
}

/// A walk among `blocks` blocks that often repeats an earlier part of itself, near or far.
fn walk(rng: &mut Rng, blocks: u32, length: usize) -> Vec<BlockId> {
    let mut walk = vec![0];
    while walk.len() < length {
        walk.extend((0..rng.usize(..6)).map(|_| rng.u32(..blocks)));
        let reach = walk.len().min(1 << rng.u32(..23));
        let from = walk.len() - rng.usize(1..=reach);
        (from..from + rng.usize(..length.min(400))).for_each(|at| walk.push(walk[at]));
    }
    walk
}

/// Every kind of event, with `walk` cut into runs.
fn events<'a>(rng: &mut Rng, blocks: u32, mut walk: &'a [BlockId]) -> Vec<Event<'a>> {
    let mut events: Vec<_> =
        (0..blocks).map(|_| block(rng.u64(..1 << 47), rng.usize(1..64))).collect();
    let longest = walk.len() / 6 + 1;
    while !walk.is_empty() {
        let (thread, number) = (rng.u32(..), rng.u32(..));
        let blocks = walk.split_off(..rng.usize(..=longest.min(walk.len()))).unwrap();
        events.push(Event::Run { thread, blocks });
        events.push(match rng.u8(..5) {
            0 => Event::Syscall { thread, number, argument: rng.u64(..) },
            1 => Event::Return { thread, number, result: rng.i64(..) },
            2 => Event::Signal { thread, number },
            3 => Event::Resume { thread },
            _ => Event::ThreadEnd { thread },
        });
    }
    events
}

fn image() -> Image {
    let mut image = Image { generates_code: true, ..Image::default() };
    image.modules.push(Module {
        path: "/opt/my db/a.so".into(),
        build_id: vec![1, 2, 3],
        bias: 0x1000,
        extent: Addr(0x1000)..Addr(0x3000),
        left_alone: Some("for a reason".into()),
        ..Module::default()
    });
    image.insert(Addr(0x1000), vec![1, 2, 3]);
    image.insert(Addr(0x1003), vec![4, 5]);
    image
}

fn written(events: &[Event], compression: Compression) -> Vec<u8> {
    let mut writer = Writer::new(Vec::new(), compression).unwrap();
    events.iter().for_each(|&event| writer.write(event).unwrap());
    writer.finish(End::WindowClosed, Some(&image())).unwrap()
}

fn assert_holds(bytes: &[u8], events: &[Event]) {
    let mut reader = Reader::new(bytes).unwrap();
    for &event in events {
        assert!(reader.read().unwrap() == Some(event));
    }
    assert_eq!(reader.read().unwrap(), None);
    let (end, found) = reader.finish().unwrap();
    assert_eq!(end, End::WindowClosed);
    assert_eq!(format!("{found:?}"), format!("{:?}", Some(image())));
}

fn refusal(bytes: &[u8]) -> Option<Error> {
    Reader::new(bytes).and_then(Reader::finish).err()
}

#[test]
fn what_is_written_is_read() {
    for seed in 0..100 {
        let rng = &mut Rng::with_seed(seed);
        let (blocks, length) = (rng.u32(1..50), 1 << rng.u32(..18));
        let walk = walk(rng, blocks, length);
        let events = events(rng, blocks, &walk);
        BOTH.into_iter().for_each(|method| assert_holds(&written(&events, method), &events));
    }
}

#[test]
fn a_trace_longer_than_the_window_is_read_and_is_small() {
    let rng = &mut Rng::with_seed(1);
    let request: Vec<_> = (0..100_003).map(|_| rng.u32(..1000)).collect();
    let walk = [walk(rng, 1000, 1 << 20), request.repeat(80)].concat();
    let events = events(rng, 1000, &walk);
    let bytes = written(&events, Compression::Packed);
    assert_holds(&bytes, &events);
    assert!(bytes.len() < 4 * walk.len() / 10, "{} bytes", bytes.len());
}

#[test]
fn every_truncation_and_every_changed_byte_is_refused() {
    for (seed, method) in (0..6).zip(BOTH.into_iter().cycle()) {
        let rng = &mut Rng::with_seed(seed);
        let walk = walk(rng, 5, 60);
        let events = events(rng, 5, &walk);
        let bytes = written(&events, method);
        for at in 0..bytes.len() {
            std::assert_matches!(refusal(&bytes[..at]), Some(Error::Truncated), "{seed}: {at}");
            let mut changed = bytes.clone();
            changed[at] ^= 1 << rng.u8(..8);
            // Some bits of a DEFLATE stream mean nothing.
            if refusal(&changed).is_none() {
                assert_eq!(method, Compression::Packed);
                assert_holds(&changed, &events);
            }
        }
        assert!(refusal(&[&bytes[..], &[0]].concat()).is_some());
        std::assert_matches!(refusal(&bytes.repeat(2)), Some(Error::Corrupt(_)));
    }
}

#[test]
fn random_steps_are_refused() {
    let header = &written(&[], Compression::Packed)[..16];
    for seed in 0..2000 {
        let rng = &mut Rng::with_seed(seed);
        let steps: Vec<_> = (0..rng.usize(..40)).map(|_| rng.u8(..) >> rng.u8(..8)).collect();
        let frame = miniz_oxide::deflate::compress_to_vec(&steps, 0);
        assert!(refusal(&[header, &(frame.len() as u32).to_le_bytes(), &frame].concat()).is_some());
    }
}

#[test]
fn other_files_and_newer_traces_are_named() {
    std::assert_matches!(refusal(b"\x7fELF"), Some(Error::Foreign));
    let mut bytes = written(&[], Compression::None);
    bytes[8] += 1;
    std::assert_matches!(refusal(&bytes), Some(Error::Newer(version)) if version == VERSION + 1);
}

#[test]
fn impossible_events_are_refused_despite_a_right_checksum() {
    let run = Event::Run { thread: 0, blocks: &[0, 1] };
    for events in [&[block(0, 1), run][..], &[block(0, 0)], &[block(u64::MAX, 1)]] {
        std::assert_matches!(refusal(&written(events, Compression::None)), Some(Error::Corrupt(_)));
    }
}

#[test]
fn an_image_reads_across_pieces_but_not_past_them() {
    let (image, mut bytes) = (image(), [0; 4]);
    assert!(image.read(Addr(0x1001), &mut bytes) && bytes == [2, 3, 4, 5]);
    assert!(!image.read(Addr(0x1002), &mut bytes) && !image.read(Addr(0xfff), &mut bytes));
    let holds = |bytes| image.holds(&Block { start: Addr(0x1000), instructions: 1, bytes });
    assert!(holds(&[1, 2]) && !holds(&[1, 3]));
}

fn fixture_events() -> [Event<'static>; 8] {
    [
        block(0x1000, 3),
        block(0x1003, 2),
        Event::Run { thread: 0, blocks: &[0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1] },
        Event::Syscall { thread: 0, number: 45, argument: 7 },
        Event::Return { thread: 0, number: 45, result: -11 },
        Event::Signal { thread: 1, number: 15 },
        Event::Resume { thread: 1 },
        Event::ThreadEnd { thread: 1 },
    ]
}

#[test]
fn version_1_stays_readable() {
    assert_holds(&std::fs::read("fixtures/v1.trace").unwrap(), &fixture_events());
}
