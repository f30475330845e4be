use crate::format::{self, Location};
use crate::{Key, Saved};
use dynopt_optimizer::{Addr, BlockCount, EdgeCount, Memory, Module, Profile, Program};
use proptest::prelude::*;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::{fs, path::Path};

const CODE: u64 = 0x1000;
const SLOT: u64 = 0x2000;
/// `l: call [rip+SLOT]; dec ebx; jnz l; ret`
const MAIN: &[u8] = &[0xff, 0x15, 0xfa, 0x0f, 0, 0, 0xff, 0xcb, 0x75, 0xf6, 0xc3];
/// `mov eax, 1; ret`
const LIBRARY: &[u8] = &[0xb8, 1, 0, 0, 0, 0xc3];

/// An executable that calls a library through its GOT.
struct Process {
    modules: Vec<Module>,
    memory: Vec<Vec<u8>>,
}

impl Process {
    fn at(main: u64, library: u64) -> Self {
        let mut process = Self { modules: Vec::new(), memory: Vec::new() };
        for (path, bias, code) in [("/bin/app", main, MAIN), ("/lib/libone.so", library, LIBRARY)] {
            let range = |start: u64, size: u64| Addr(bias + start)..Addr(bias + start + size);
            process.modules.push(Module {
                path: path.into(),
                build_id: code[..4].into(),
                bias,
                is_main: code == MAIN,
                extent: range(0, 0x3000),
                code: vec![range(CODE, 0x1000)],
                constants: vec![range(SLOT, 8)],
                functions: vec![range(CODE, code.len() as u64)],
                ..Module::default()
            });
            let mut bytes = vec![0xcc; 0x3000];
            bytes[CODE as usize..][..code.len()].copy_from_slice(code);
            bytes[SLOT as usize..][..8].copy_from_slice(&(library + CODE).to_le_bytes());
            process.memory.push(bytes);
        }
        process
    }

    fn new() -> Self {
        Self::at(0x5555_0000_0000, 0x7f00_0000_0000)
    }

    fn program(&self) -> Program<'_> {
        Program { modules: &self.modules, memory: self, generates_code: false }
    }

    fn saved(&self) -> Saved {
        Saved::capture(&profile(&self.modules, 1), &self.program()).unwrap()
    }
}

impl Memory for Process {
    fn read(&self, at: Addr, into: &mut [u8]) -> bool {
        let Some(index) = self.program().module_index(at) else { return false };
        let bytes =
            self.memory[index][(at.0 - self.modules[index].bias) as usize..].get(..into.len());
        bytes.map(|bytes| into.copy_from_slice(bytes)).is_some()
    }
}

fn profile(modules: &[Module], runs: u64) -> Profile {
    let [main, library] = [0, 1].map(|index| Addr(modules[index].bias + CODE));
    let block =
        |start, size, count: u64| BlockCount { start, size, count: count.saturating_mul(runs) };
    let edge = |from, to, count: u64| EdgeCount { from, to, count: count.saturating_mul(runs) };
    Profile {
        blocks: vec![
            block(main, 6, 100),
            block(main + 6, 4, 100),
            block(main + 10, 1, 1),
            block(library, 6, 100),
        ],
        edges: vec![edge(main, library, 100), edge(main + 8, main, 99)],
    }
}

fn encoded() -> Vec<u8> {
    format::encode(&Process::new().saved().body).unwrap()
}

#[track_caller]
fn refused<T>(result: anyhow::Result<T>, cause: &str) {
    let message = format!("{:#}", result.err().expect("it was accepted"));
    assert!(message.contains(cause), "{message:?} lacks {cause:?}");
}

#[test]
fn a_profile_moves_with_the_load_addresses() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("app.prof");
    Process::new().saved().save(&path).unwrap();
    let later = Process::at(0x5600_1234_5000, 0x7fff_4321_0000);
    let bound = Saved::load(&path).unwrap().bind(&later.program()).unwrap();
    assert_eq!((bound.profile, bound.dropped), (profile(&later.modules, 1), vec![]));
    assert_eq!(fs::read(&path).unwrap(), format::encode(&later.saved().body).unwrap());
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
}

#[test]
fn version_1_still_opens() {
    let saved =
        Saved::load(&Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/v1.prof")).unwrap();
    let process = Process::new();
    assert_eq!(saved.bind(&process.program()).unwrap().profile, profile(&process.modules, 1));
    assert_eq!(saved.body, process.saved().body);
}

#[test]
fn another_executable_is_refused() {
    let saved = Process::new().saved();
    let mut process = Process::new();
    process.memory[0][CODE as usize + 7] ^= 1;
    refused(
        saved.bind(&process.program()),
        "stale: in app, the code at 0x1006 is not what was profiled",
    );
    process.modules[0].build_id = vec![7];
    refused(
        saved.bind(&process.program()),
        "stale: it is of app with build id ff15fa0f, and this one has build id 07",
    );
    process.modules[0].path = "/bin/other".into();
    refused(saved.bind(&process.program()), "another program: /bin/app, not /bin/other");
    refused(saved.merge(process.saved()), "it is of other with build id 07, not app");
}

#[test]
fn a_renamed_executable_keeps_its_profile() {
    let mut process = Process::new();
    process.modules[0].path = "/opt/renamed".into();
    assert_eq!(
        Process::new().saved().bind(&process.program()).unwrap().profile,
        profile(&process.modules, 1)
    );
}

#[test]
fn a_changed_library_loses_only_its_own_part() {
    type Change = fn(&mut Process);
    let changes: [(Change, &str); 4] = [
        (|process| process.modules[1].build_id = vec![7], "has changed"),
        (|process| process.memory[1][CODE as usize + 1] = 2, "not what was profiled"),
        (|process| process.modules[1].code.clear(), "not what was profiled"),
        (|process| process.modules.truncate(1), "not loaded"),
    ];
    for (change, why) in changes {
        let mut process = Process::new();
        let whole = profile(&process.modules, 1);
        change(&mut process);
        let bound = Process::new().saved().bind(&process.program()).unwrap();
        assert_eq!(
            bound.profile,
            Profile { blocks: whole.blocks[..3].into(), edges: whole.edges[1..].into() }
        );
        assert!(
            matches!(&bound.dropped[..], [it] if it.module == "libone.so" && it.why.contains(why)),
            "{bound:?}"
        );
    }
}

#[test]
fn a_library_that_never_ran_is_pointed_to_but_not_missed() {
    let mut process = Process::new();
    let mut profile = profile(&process.modules, 1);
    profile.blocks.pop();
    let saved = Saved::capture(&profile, &process.program()).unwrap();
    let replay = saved.replay();
    let [app, one] = [0, 1].map(|index| Addr(replay.program().modules[index].bias));
    assert_eq!(replay.program().constant_pointer(app + SLOT), Some(one + CODE));
    process.modules.pop();
    assert_eq!(saved.bind(&process.program()).unwrap().dropped, []);
}

#[test]
fn without_a_build_id_all_the_code_is_the_key() {
    let mut process = Process::new();
    process.modules.iter_mut().for_each(|module| module.build_id.clear());
    let saved = process.saved();
    std::assert_matches!(saved.parts()[0].key, Key::Code { size: 0x1000, .. });
    assert_eq!(saved.bind(&process.program()).unwrap().profile, profile(&process.modules, 1));
    process.memory[0][0x1800] = 0x90;
    refused(saved.bind(&process.program()), "stale: it is of app with code hash");
}

#[test]
fn what_cannot_be_checked_later_is_not_captured() {
    let process = Process::new();
    let mut wild = profile(&process.modules, 1);
    let main = wild.blocks[0].start;
    let blocks = [(Addr(0x10), 4), (main, 3), (main, 0), (main, u32::MAX), (main + 0x1000, 1)];
    wild.blocks.extend(blocks.map(|(start, size)| BlockCount { start, size, count: 1 }));
    wild.edges.extend([Addr(0x10), main + 1].map(|to| EdgeCount { from: main, to, count: 1 }));
    assert_eq!(Saved::capture(&wild, &process.program()).unwrap().body, process.saved().body);
}

#[test]
fn merging_adds_counts_and_saturates() {
    let (process, other) = (Process::new(), Process::at(0x10000, 0x20000));
    let sum = process.saved().merge(other.saved()).unwrap();
    assert_eq!(sum.bind(&process.program()).unwrap().profile, profile(&process.modules, 2));
    let full = profile(&process.modules, u64::MAX);
    let sum = sum.merge(Saved::capture(&full, &process.program()).unwrap()).unwrap();
    assert_eq!(sum.bind(&process.program()).unwrap().profile, full);
}

#[test]
fn a_merged_profile_serves_both_builds_of_a_library() {
    let (old, mut new) = (Process::new(), Process::new());
    new.memory[1][CODE as usize + 1] = 2;
    refused(
        old.saved().merge(new.saved()),
        "libone.so has the same build id b8010000 but other code",
    );
    new.modules[1].build_id = vec![7];
    let sum = old.saved().merge(new.saved()).unwrap();
    for process in [old, new] {
        let bound = sum.bind(&process.program()).unwrap();
        assert_eq!(
            Vec::from_iter(bound.profile.blocks.iter().map(|block| block.count)),
            [200, 200, 2, 100]
        );
        assert_eq!(Vec::from_iter(bound.profile.edges.iter().map(|edge| edge.count)), [100, 198]);
        assert_eq!(bound.dropped, []);
    }
}

#[test]
fn a_replay_has_the_code_the_slots_and_the_zones() {
    for (main, library, near) in
        [(0, 0x7f00_0000_0000, false), (0x7f00_0000_0000, 0x7f00_0001_0000, true)]
    {
        let saved = Process::at(main, library).saved();
        let replay = saved.replay();
        let program = replay.program();
        let [app, one] = [0, 1].map(|index| Addr(program.modules[index].bias));
        assert_eq!((app == Addr(0), one - app < 1 << 31), (main == 0, near));
        assert_eq!(replay.zones().len(), if near { 1 } else { 2 });
        assert_eq!(replay.profile, profile(program.modules, 1));
        assert_eq!(program.constant_pointer(app + SLOT), Some(one + CODE));
        assert_eq!(saved.bind(&program).unwrap().profile, replay.profile);
        assert!(replay.read(app + CODE, &mut [0; 0x1000]) && !replay.read(app + 0x2800, &mut [0]));
    }
}

#[test]
fn every_truncation_and_every_flipped_bit_is_refused() {
    let bytes = encoded();
    for size in 1..bytes.len() {
        refused(format::read(&bytes[..size]), "truncated");
    }
    for bit in 0..8 * bytes.len() {
        let mut bytes = bytes.clone();
        bytes[bit / 8] ^= 1 << (bit % 8);
        assert!(format::read(&bytes[..]).is_err(), "bit {bit}");
    }
}

#[test]
fn a_refusal_names_the_file_and_the_cause() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("bad.prof");
    let with = |at: usize, byte: u8| {
        let mut bytes = encoded();
        bytes[at] = byte;
        bytes
    };
    refused(Saved::load(&path), "bad.prof: No such file");
    for (bytes, cause) in [
        (vec![], "the file is empty"),
        (b"\x7fELF".into(), "not a dynopt profile"),
        (with(8, 2), "it has format version 2"),
        (with(15, 0x7f), "its 2130706"),
        (with(30, 0), "damaged: the checksum is wrong"),
        (encoded().repeat(2), "damaged: data follows its end"),
    ] {
        fs::write(&path, bytes).unwrap();
        refused(Saved::load(&path), &format!("bad.prof: {cause}"));
    }
    let fifo = directory.path().join("fifo");
    nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
    refused(Saved::load(&fifo), "not a regular file");
    refused(Process::new().saved().save(&fifo), "not a regular file");
}

#[test]
fn addresses_inside_instructions_are_refused() {
    let sealed = |body| format::seal(&postcard::to_stdvec(&body).unwrap());
    let mut body = Process::new().saved().body;
    body.parts[0].edges.insert((CODE, Location { part: 1, at: CODE + 1 }), 1);
    refused(format::read(&sealed(body.clone())[..]), "does not join two instructions");
    body.parts[0].blocks.insert((CODE, 5), 1);
    refused(format::read(&sealed(body)[..]), "not whole instructions");
}

#[test]
fn saving_overwrites_only_profiles() {
    let directory = tempfile::tempdir().unwrap();
    let (saved, path) = (Process::new().saved(), directory.path().join("notes"));
    fs::write(&path, "precious").unwrap();
    refused(saved.save(&path), "not a profile");
    assert_eq!(fs::read(&path).unwrap(), b"precious");
    for replaceable in [&[][..], &encoded()[..30]] {
        fs::write(&path, replaceable).unwrap();
        saved.save(&path).unwrap();
        assert_eq!(fs::read(&path).unwrap(), encoded());
    }
    refused(Saved::check_destination(&directory.path().join("missing/p")), "missing: No such file");
    refused(Saved::check_destination(directory.path()), "not a regular file");
}

#[test]
fn saving_follows_only_links_that_nobody_else_controls() {
    let directory = tempfile::tempdir().unwrap();
    let [links, target] = ["links", "target"].map(|name| directory.path().join(name));
    [&links, &target].into_iter().for_each(|path| fs::create_dir(path).unwrap());
    symlink(&target, links.join("directory")).unwrap();
    symlink("../target/p", links.join("file")).unwrap();
    symlink("loop", links.join("loop")).unwrap();
    let saved = Process::new().saved();
    for path in ["directory/p", "file"] {
        fs::set_permissions(&links, fs::Permissions::from_mode(0o777)).unwrap();
        refused(saved.save(&links.join(path)), "a link that another user controls");
        assert!(!target.join("p").exists());
        fs::set_permissions(&links, fs::Permissions::from_mode(0o755)).unwrap();
        saved.save(&links.join(path)).unwrap();
        fs::remove_file(target.join("p")).unwrap();
    }
    refused(saved.save(&links.join("loop")), "too many links");
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 20_000,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        ..Default::default()
    })]

    /// The checksum is made right again, so that the damage reaches the parser.
    #[test]
    fn whatever_the_parser_accepts_is_safe_to_use(
        edits in prop::collection::vec((any::<prop::sample::Index>(), 0..3usize, prop::collection::vec(any::<u8>(), 0..3)), 1..4),
    ) {
        let process = Process::new();
        let mut bytes = encoded().split_off(format::HEADER_SIZE);
        for (at, removed, inserted) in edits {
            let at = at.index(bytes.len() - removed);
            bytes.splice(at..at + removed, inserted);
        }
        if let Ok(body) = format::read(&format::seal(&bytes)[..]) {
            prop_assert_eq!(&format::read(&format::encode(&body).unwrap()[..]).unwrap(), &body);
            let saved = Saved { name: String::new(), body };
            let replay = saved.replay();
            prop_assert!(replay.program().modules.is_sorted_by(|a, b| a.extent.end <= b.extent.start));
            for block in saved.bind(&process.program()).map_or(vec![], |bound| bound.profile.blocks) {
                prop_assert!(process.program().module_at(block.start).is_some_and(|it| it.code[0].contains(&block.start)));
            }
            _ = saved.merge(process.saved());
        }
    }
}
