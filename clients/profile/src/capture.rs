//! From one process's profile to a saved one.

use crate::Saved;
use crate::format::{Body, Key, Location, MAX_ADDRESS, Part, Setting};
use crate::merge::add;
use anyhow::{Context, Result};
use dynopt_optimizer::{Addr, BlockCount, Module, Profile, Program};
use iced_x86::Instruction;
use std::ops::Range;

/// Of a larger function, only the blocks that ran are kept.
const MAX_FUNCTION_SIZE: u64 = 1 << 20;
/// A decoder may read this far past the last instruction.
const LOOKAHEAD: u64 = 16;
const REACH: u64 = 1 << 31;

/// None if the module has no build id and its code cannot be read.
pub fn key_of(module: &Module, program: &Program) -> Option<Key> {
    if !module.build_id.is_empty() {
        return Some(Key::BuildId(module.build_id.clone()));
    }
    let (mut hasher, mut size) = (crc32fast::Hasher::new(), 0);
    let mut buffer = vec![0; 1 << 16];
    for range in &module.code {
        for at in (range.start.0..range.end.0).step_by(buffer.len()) {
            let chunk = &mut buffer[..(range.end.0 - at).min(1 << 16) as usize];
            program.memory.read(Addr(at), chunk).then(|| hasher.update(chunk))?;
            size += chunk.len() as u64;
        }
    }
    Some(Key::Code { size, crc32: hasher.finalize() })
}

impl Saved {
    /// Leaves out whatever lies in no module, since it has no address that another process shares.
    pub fn capture(profile: &Profile, program: &Program) -> Result<Self> {
        let mut blocks = vec![Vec::new(); program.modules.len()];
        for block in &profile.blocks {
            program.module_index(block.start).inspect(|&module| blocks[module].push(*block));
        }
        let main = program
            .modules
            .iter()
            .position(|module| module.is_main)
            .context("found no executable")?;
        // A library that did not run may still be where a GOT slot points, but is not worth hashing.
        let wanted =
            |index: usize| !blocks[index].is_empty() || !program.modules[index].build_id.is_empty();
        let libraries = (0..blocks.len()).filter(|&index| index != main && wanted(index));

        let mut parts: Vec<Part> = Vec::new();
        let mut part_of = vec![None; blocks.len()];
        let mut modules = Vec::new();
        let zones = zones(program.modules);
        for index in std::iter::once(main).chain(libraries) {
            let module = &program.modules[index];
            let new = |part: &Part| parts.iter().all(|other| other.key != part.key);
            if let Some(part) =
                capture_part(module, &blocks[index], zones[index], program).filter(new)
            {
                part_of[index] = Some(parts.len());
                parts.push(part);
                modules.push(module);
            }
        }
        part_of[main].context("cannot read the executable's code")?;

        let locate = |at: Addr| {
            let index = program.module_index(at)?;
            Some(Location { part: part_of[index]?, at: at - Addr(program.modules[index].bias) })
        };
        let starts = parts.iter().map(Part::instruction_starts).collect::<Result<Vec<_>>>()?;
        let ran = |at: Addr| locate(at).filter(|it| starts[it.part].contains(&it.at));
        for edge in &profile.edges {
            if let (Some(from), Some(to)) = (ran(edge.from), ran(edge.to)) {
                add(&mut parts[from.part].edges, (from.at, to), edge.count);
            }
        }
        for (part, module) in parts.iter_mut().zip(&modules) {
            let read = swept(part).filter_map(|instruction| branch_slot(&instruction));
            let slots = read.filter(|slot| part.setting.extent.contains(slot));
            let bound =
                |slot| Some((slot, locate(program.constant_pointer(Addr(slot) + module.bias)?)?));
            part.slots = slots.filter_map(bound).collect();
        }
        let body =
            Body { fixed: modules[0].bias == 0, generates_code: program.generates_code, parts };
        Ok(Self { name: "the new profile".into(), body })
    }
}

fn zones(modules: &[Module]) -> Vec<u16> {
    let (mut zone, mut start) = (0u16, Addr(0));
    let next = |module: &Module| {
        if module.extent.end - start >= REACH {
            (zone, start) = (zone.saturating_add(1), module.extent.start);
        }
        zone
    };
    modules.iter().map(next).collect()
}

fn capture_part(
    module: &Module,
    blocks: &[BlockCount],
    zone: u16,
    program: &Program,
) -> Option<Part> {
    let linked = |at: Addr| at - Addr(module.bias);
    let extent = linked(module.extent.start)..linked(module.extent.end);
    if extent.is_empty() || extent.end > MAX_ADDRESS {
        return None;
    }
    let clip = |range: &Range<Addr>| {
        linked(range.start.max(module.extent.start))..linked(range.end.min(module.extent.end))
    };
    let ranges = |ranges: &[Range<Addr>]| {
        ranges.iter().map(clip).filter(|range| !range.is_empty()).collect()
    };
    let slots = module.caller_sensitive_slots.iter().map(|&slot| linked(slot));
    let mut part = Part {
        path: module.path.clone(),
        key: key_of(module, program)?,
        blocks: Default::default(),
        edges: Default::default(),
        functions: Default::default(),
        text: Default::default(),
        slots: Default::default(),
        setting: Setting {
            zone,
            code: ranges(&module.code),
            constants: ranges(&module.constants),
            pinned: ranges(&module.pinned),
            caller_sensitive_slots: slots.filter(|slot| extent.contains(slot)).collect(),
            unloadable: module.unloadable,
            left_alone: module.left_alone.clone(),
            extent,
        },
    };

    let mut pending = Vec::new();
    for block in blocks.iter().filter(|block| holds(module, block.start, block.size)) {
        let start = linked(block.start);
        part.text.keep(
            start..start + u64::from(block.size) + LOOKAHEAD,
            program.memory,
            module.bias,
        );
        if part.text.block(start, block.size).is_some() {
            add(&mut part.blocks, (start, block.size), block.count);
            pending.push(block.start);
        }
    }
    // The optimizer also surveys what a function may jump to: its cold part, and its tail calls.
    while let Some(at) = pending.pop() {
        if let Some(Range { start, end }) =
            module.function_at(at).map(clip).filter(|range| !range.is_empty())
            && part.functions.insert((start, end))
            && end - start <= MAX_FUNCTION_SIZE
        {
            part.text.keep(start..end + LOOKAHEAD, program.memory, module.bias);
            let instructions = part.text.decode(start, (end - start) as u32);
            let jumps = instructions
                .iter()
                .filter(|it| it.is_jmp_short_or_near() || it.is_jcc_short_or_near());
            let away =
                jumps.map(Instruction::near_branch_target).filter(|to| !(start..end).contains(to));
            pending.extend(away.map(|to| Addr(to) + module.bias));
        }
    }
    Some(part)
}

/// Whether a block lies wholly in `module`'s code.
pub fn holds(module: &Module, start: Addr, size: u32) -> bool {
    let within =
        |range: &Range<Addr>| range.contains(&start) && u64::from(size) <= range.end - start;
    within(&module.extent) && module.code.iter().any(within)
}

/// The instructions of every block and kept function, some of them twice.
fn swept(part: &Part) -> impl Iterator<Item = Instruction> {
    let small = part.functions.iter().filter(|(start, end)| end - start <= MAX_FUNCTION_SIZE);
    let functions = small.map(|&(start, end)| (start, (end - start) as u32));
    functions
        .chain(part.blocks.keys().copied())
        .flat_map(|(start, size)| part.text.decode(start, size))
}

/// The address from which a call or a jump takes its target, if that is RIP-relative.
fn branch_slot(instruction: &Instruction) -> Option<u64> {
    let branches = instruction.is_call_near_indirect() || instruction.is_jmp_near_indirect();
    (branches && instruction.is_ip_rel_memory_operand())
        .then(|| instruction.ip_rel_memory_address())
}
