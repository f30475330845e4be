//! The original code: what its instructions are, which may be copied, and which do nothing.

use crate::Cause;
use crate::operand::{Operand, near_target};
use dynopt_optimizer::{Addr, Module, Program};
use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, Register};
use rustc_hash::FxHashMap;
use std::ops::Range;

pub const PAGE_SIZE: u64 = 4096;
pub const LONGEST_INSTRUCTION: usize = 15;
/// With this, a branch that Intel and AMD read differently has no 64-bit target, and is refused.
pub const DECODING: u32 = DecoderOptions::AMD;
/// Ends a walk through instructions that do nothing, which may be a cycle.
const MAX_SILENT_STEPS: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Plain,
    Nop,
    Jump(Addr),
    Branch(Addr),
    Call(Addr),
    IndirectJump,
    IndirectCall,
    Return,
    /// System calls, traps and every other transfer of control.
    Special,
}

impl Kind {
    pub fn of(insn: &Instruction) -> Self {
        match (insn.flow_control(), near_target(insn).map(Addr)) {
            _ if insn.is_privileged() || insn.memory_base() == Register::EIP => Self::Special,
            _ if matches!(insn.mnemonic(), Mnemonic::Nop | Mnemonic::Endbr64) => Self::Nop,
            (FlowControl::Next, _) => Self::Plain,
            (_, Some(to)) if insn.is_jmp_short_or_near() => Self::Jump(to),
            (_, Some(to)) if insn.is_jcc_short_or_near() => Self::Branch(to),
            (_, Some(to)) if insn.is_call_near() => Self::Call(to),
            _ => match insn.code() {
                Code::Jmp_rm64 => Self::IndirectJump,
                Code::Call_rm64 => Self::IndirectCall,
                Code::Retnq | Code::Retnq_imm16 => Self::Return,
                _ => Self::Special,
            },
        }
    }
}

/// One original instruction.
#[derive(Clone, Copy)]
pub struct Source {
    pub insn: Instruction,
    pub kind: Kind,
    bytes: [u8; LONGEST_INSTRUCTION],
    /// Where its RIP-relative displacement starts.
    displacement: Option<usize>,
}

impl Source {
    pub fn at(&self) -> Addr {
        Addr(self.insn.ip())
    }

    pub fn next(&self) -> Addr {
        Addr(self.insn.next_ip())
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.insn.len()]
    }

    /// Whether `insn` has the same bytes, but for a RIP-relative operand that names the same address.
    pub fn is_copied_by(&self, insn: &Instruction, bytes: &[u8]) -> bool {
        let own = self.bytes();
        let Some(field) = self.displacement else { return own == bytes };
        own.len() == bytes.len()
            && own.get(..field) == bytes.get(..field)
            && own.get(field + 4..) == bytes.get(field + 4..)
            && insn.ip_rel_memory_address() == self.insn.ip_rel_memory_address()
    }
}

pub fn overlap<T: Ord>(a: &Range<T>, b: &Range<T>) -> bool {
    a.start < b.end && b.start < a.end
}

pub struct Original<'a> {
    pub program: Program<'a>,
    /// Empty where a page cannot be read.
    pages: FxHashMap<u64, Vec<u8>>,
    constants: FxHashMap<Addr, Option<Addr>>,
    /// The module of the last look-up, which is nearly always the next one's too.
    recent: Option<&'a Module>,
}

impl<'a> Original<'a> {
    pub fn new(program: Program<'a>) -> Self {
        Self { program, pages: FxHashMap::default(), constants: FxHashMap::default(), recent: None }
    }

    fn module(&mut self, at: Addr) -> Option<&'a Module> {
        if !self.recent.is_some_and(|module| module.extent.contains(&at)) {
            self.recent = self.program.module_at(at);
        }
        self.recent
    }

    /// The instruction at `at`, if all of it lies in a module's code.
    pub fn decode(&mut self, at: Addr) -> Option<Source> {
        let code = self.module(at)?.code.iter().find(|code| code.contains(&at))?;
        let wanted = (code.end - at).min(LONGEST_INSTRUCTION as u64) as usize;
        let (mut bytes, mut size) = ([0; LONGEST_INSTRUCTION], 0);
        while size < wanted {
            let rest = self.rest_of_page(at + size as u64);
            if rest.is_empty() {
                break;
            }
            let more = rest.len().min(wanted - size);
            bytes[size..size + more].copy_from_slice(&rest[..more]);
            size += more;
        }
        let mut decoder = Decoder::try_with_ip(64, &bytes[..size], at.0, DECODING).ok()?;
        let insn = decoder.decode();
        let displacement = (insn.is_ip_rel_memory_operand())
            .then(|| decoder.get_constant_offsets(&insn).displacement_offset());
        (!insn.is_invalid()).then(|| Source { insn, kind: Kind::of(&insn), bytes, displacement })
    }

    fn rest_of_page(&mut self, at: Addr) -> &[u8] {
        let (memory, offset) = (self.program.memory, at.0 % PAGE_SIZE);
        let page = self.pages.entry(at.0 - offset).or_insert_with_key(|&start| {
            let mut page = vec![0; PAGE_SIZE as usize];
            if memory.read(Addr(start), &mut page) { page } else { Vec::new() }
        });
        page.get(offset as usize..).unwrap_or_default()
    }

    /// The instruction at `at`, if it may run anywhere else, or be left out.
    pub fn movable(&mut self, at: Addr) -> Result<Source, Cause> {
        let source = self.decode(at).ok_or(Cause::NoOriginal)?;
        let module = self.module(at).ok_or(Cause::NoOriginal)?;
        let why = if source.kind == Kind::Special {
            "it is a system call, a trap or a rare branch"
        } else if module.left_alone.is_some() {
            "its module is left alone"
        } else if module.pinned.iter().any(|range| overlap(range, &(at..source.next()))) {
            "it is pinned"
        } else {
            return Ok(source);
        };
        Err(Cause::MustStay(why))
    }

    /// Whether whatever lies at `to` stays there for as long as the code at `from` can run.
    pub fn outlives(&mut self, to: Addr, from: Addr) -> bool {
        self.module(to).is_none_or(|module| !module.unloadable || module.extent.contains(&from))
    }

    /// Where the indirect branch `source` leads, if that can never change.
    pub fn bound_target(&mut self, source: &Source) -> Option<Addr> {
        let slot = Operand::of(&source.insn, 0).slot()?;
        let program = self.program;
        let value = *self.constants.entry(slot).or_insert_with(|| program.constant_pointer(slot));
        value.filter(|_| self.outlives(slot, source.at()))
    }

    /// Where `source` leads, if it changes nothing but the instruction pointer.
    pub fn silent_successor(&mut self, source: &Source) -> Option<Addr> {
        match source.kind {
            Kind::Nop => Some(source.next()),
            Kind::Jump(to) => Some(to),
            Kind::IndirectJump => self.bound_target(source),
            _ => None,
        }
    }

    /// Checks that the original, sent from `site` to `from`, gets to `to` with nothing changed.
    /// Gives the last instruction on the way.
    pub fn walk(&mut self, mut site: Addr, from: Addr, to: Addr) -> Result<Addr, Cause> {
        let mut at = from;
        for _ in 0..MAX_SILENT_STEPS {
            if at == to {
                return Ok(site);
            }
            let next = self.decode(at).and_then(|source| self.silent_successor(&source));
            let Some(next) = next else { break };
            self.movable(at)?;
            if !self.outlives(at, site) {
                return Err(Cause::Unloadable(at));
            }
            (site, at) = (at, next);
        }
        Err(Cause::WrongTarget { emitted: to, original: from })
    }

    /// Whether `source` branches through the slot of a function that looks at who calls it.
    pub fn is_caller_sensitive(&mut self, source: &Source) -> bool {
        let indirect = matches!(source.kind, Kind::IndirectJump | Kind::IndirectCall);
        Operand::of(&source.insn, 0).slot().is_some_and(|slot| {
            indirect && self.module(slot).is_some_and(|m| m.caller_sensitive_slots.contains(&slot))
        })
    }
}
