//! Seeded miscompilations of random programs. The verifier refuses each that could matter.

use crate::harness::{Case, instructions};
use crate::machine::Mode;
use crate::properties::for_programs;
use dynopt_optimizer::{Addr, CopyAddr, Image, Settings};
use fastrand::Rng;
use gimli::{
    BaseAddresses, EhFrame, EhFrameHdr, LittleEndian, RegisterRule, UnwindContext, UnwindSection,
    X86_64,
};
use iced_x86::{ConditionCode, Instruction, Mnemonic, OpKind};
use std::ops::Range;

const MUTANTS_PER_IMAGE: usize = 150;

/// Applies `mutate`, which says whether it could, and hands each mutant that the verifier accepts
/// to `judge`, with the images that it came from and its place among them.
fn mutate_images(
    seeds: Range<u64>,
    mutate: impl Fn(&mut Image, &mut Rng) -> Option<()>,
    judge: impl Fn(&Case, &[Image], usize, Image),
) {
    let (mut refused, mut harmless) = (0, 0);
    for_programs(seeds, |case, rng| {
        let images = case.optimize(&Settings::default()).images;
        for (index, image) in images.iter().enumerate() {
            for _ in 0..MUTANTS_PER_IMAGE {
                let mut mutant = image.clone();
                if mutate(&mut mutant, rng).is_none() || mutant == *image {
                    continue;
                }
                if case.verify(&mutant).is_ok() {
                    judge(&case, &images, index, mutant);
                    harmless += 1;
                } else {
                    refused += 1;
                }
            }
        }
    });
    println!("{refused} refused, {harmless} harmless");
    assert!(refused > 2 * harmless);
}

fn behaves(case: &Case, images: &[Image], index: usize, mutant: Image) {
    let mut images = images.to_vec();
    images[index] = mutant;
    case.compare(&images, Mode::Plain);
}

fn flip_bit(bytes: &mut [u8], rng: &mut Rng) -> Option<()> {
    *rng.choice(bytes)? ^= 1 << rng.u8(..8);
    Some(())
}

/// The bytes of a random instruction that `wanted` holds for.
fn pick<'a>(
    image: &'a mut Image,
    rng: &mut Rng,
    wanted: impl Fn(&Instruction) -> bool,
) -> Option<(Instruction, &'a mut [u8])> {
    let insn = rng.choice(instructions(image).into_iter().filter(wanted).collect::<Vec<_>>())?;
    // A drain's copy of the bytes would give the change away.
    image.drains.clear();
    Some((insn, &mut image.code[(insn.ip() - image.placement.code.0) as usize..][..insn.len()]))
}

fn is_direct(insn: &Instruction) -> bool {
    insn.op0_kind() == OpKind::NearBranch64
}

#[test]
fn flipped_bits_in_instructions() {
    mutate_images(
        400..415,
        |image, rng| flip_bit(pick(image, rng, |_| true)?.1, rng),
        |case, images, index, mutant| {
            // Only a branch or a guard's target may read differently, by moving past a `nop` or a jump.
            let pairs = instructions(&images[index]).into_iter().zip(instructions(&mutant));
            for (position, (old, new)) in pairs.enumerate() {
                let is_guard = old.mnemonic() == Mnemonic::Cmp && !mutant.map[position + 1].exact;
                let same = old.to_string() == new.to_string();
                assert!(same || is_direct(&old) || is_guard, "{old}: {new}");
            }
            behaves(case, images, index, mutant);
        },
    );
}

#[test]
fn branches_sent_to_other_instructions() {
    let retarget = |image: &mut Image, rng: &mut Rng| {
        let mapping = *rng.choice(&image.map)?;
        let to = if rng.bool() { mapping.at.0 } else { mapping.origin.0 };
        let (insn, bytes) = pick(image, rng, is_direct)?;
        let distance = to.wrapping_sub(insn.next_ip()) as i64;
        match bytes {
            [_, field] => *field = i8::try_from(distance).ok()? as u8,
            _ => *bytes.last_chunk_mut()? = i32::try_from(distance).ok()?.to_le_bytes(),
        }
        Some(())
    };
    mutate_images(420..435, retarget, behaves);
}

#[test]
fn changed_conditions() {
    let change = |image: &mut Image, rng: &mut Rng| {
        let (_, bytes) = pick(image, rng, |insn| {
            is_direct(insn) && insn.condition_code() != ConditionCode::None
        })?;
        bytes[usize::from(bytes.len() > 2)] ^= if rng.bool() { 1 } else { rng.u8(1..16) };
        Some(())
    };
    // A branch whose two ways meet at once may have the opposite condition.
    mutate_images(440..455, change, behaves);
}

#[test]
fn changed_literals() {
    let change = |image: &mut Image, rng: &mut Rng| {
        flip_bit(&mut image.code[image.text_size.next_multiple_of(64)..], rng)
    };
    // An exit may move past a `nop` or an `endbr64`.
    mutate_images(460..475, change, behaves);
}

#[test]
fn changed_patches() {
    let change = |image: &mut Image, rng: &mut Rng| {
        let (other, shift) = (*rng.choice(&image.map)?, rng.i64(-8..8) as u64);
        let (redirect, drain) = (rng.choice(&mut image.redirects)?, rng.choice(&mut image.drains)?);
        match rng.u8(..8) {
            0 => redirect.at = redirect.at + shift,
            1 => redirect.to = redirect.to + shift,
            2 => redirect.to = other.at,
            3 => flip_bit(&mut redirect.replaced, rng)?,
            4 => drain.at = drain.at + shift,
            5 => drain.to = drain.to + shift,
            6 => drain.to = other.origin,
            _ => flip_bit(&mut drain.replaced, rng)?,
        }
        Some(())
    };
    mutate_images(480..495, change, |case, images, index, mutant| {
        // A redirect may lead to a jump to its old target, or to a clone of it.
        assert_eq!(mutant.drains, images[index].drains);
        behaves(case, images, index, mutant);
    });
}

#[test]
fn changed_origins_in_the_map() {
    let change = |image: &mut Image, rng: &mut Rng| {
        let other = rng.choice(&image.map)?.origin;
        let mapping = rng.choice(&mut image.map)?;
        mapping.origin = if rng.bool() { other } else { mapping.origin + rng.i64(-8..8) as u64 };
        Some(())
    };
    mutate_images(500..515, change, |_, _, _, mutant| panic!("accepted: {:?}", mutant.map));
}

/// The expressions for the return address and rsp at each instruction, found as an unwinder would.
fn unwind_rules(image: &Image) -> Vec<[Vec<u8>; 2]> {
    let base = image.placement.unwind.0;
    let bases = BaseAddresses::default().set_eh_frame_hdr(base);
    let header = EhFrameHdr::new(&image.unwind, LittleEndian).parse(&bases, 8).unwrap();
    let start = header.eh_frame_ptr().pointer();
    let frames = EhFrame::new(&image.unwind[(start - base) as usize..], LittleEndian);
    let (bases, table) = (bases.set_eh_frame(start), header.table().unwrap());
    let mut context = UnwindContext::new();
    let mut rules = |at: CopyAddr| {
        let row = table.unwind_info_for_address(
            &frames,
            &bases,
            &mut context,
            at.0,
            EhFrame::cie_from_offset,
        );
        [X86_64::RA, X86_64::RSP].map(|register| match row.as_ref().unwrap().register(register) {
            Some(RegisterRule::ValExpression(expression)) => {
                expression.get(&frames).unwrap().0.to_vec()
            }
            rule => panic!("{rule:?}"),
        })
    };
    image.map.iter().map(|mapping| rules(mapping.at)).collect()
}

#[test]
fn flipped_bits_in_the_unwind_table() {
    mutate_images(
        520..535,
        |image, rng| flip_bit(&mut image.unwind, rng),
        |_, images, index, mutant| assert_eq!(unwind_rules(&mutant), unwind_rules(&images[index])),
    );
}

#[test]
fn wrecked_images_cause_no_panic() {
    let wreck = |image: &mut Image, rng: &mut Rng| {
        let wild = [0, 1, 1 << 63, u64::MAX - 63, u64::MAX, rng.u64(..)][rng.usize(..6)];
        match rng.u8(..12) {
            0 => image.code.truncate(rng.usize(..image.text_size)),
            1 => image.unwind.truncate(rng.usize(..image.unwind.len() - 4)),
            2 => image.map.truncate(rng.usize(..image.map.len())),
            3 => image.text_size = wild as usize,
            4 => image.placement.code = CopyAddr(wild),
            5 => image.placement.unwind = CopyAddr(wild),
            6 => rng.choice(&mut image.map)?.origin = Addr(wild),
            7 => rng.choice(&mut image.redirects)?.at = Addr(wild),
            8 => rng.choice(&mut image.drains)?.at = CopyAddr(wild),
            9 => rng.choice(&mut image.symbols)?.start = CopyAddr(wild),
            10 => rng.fill(&mut image.code[..image.text_size]),
            _ => {
                let (start, size) = (rng.usize(4..image.unwind.len() - 20), rng.usize(8..16));
                rng.fill(&mut image.unwind[start..start + size]);
            }
        }
        Some(())
    };
    mutate_images(540..555, wreck, |_, images, index, mutant| {
        assert_eq!(unwind_rules(&mutant), unwind_rules(&images[index]));
    });
}
