//! Decoding of the original code, and what each instruction means for a copy of it.

use crate::{Addr, Program};
use iced_x86::{
    Code as Opcode, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register,
};
use rustc_hash::FxHashMap;
use std::cell::RefCell;

pub const PAGE_SIZE: u64 = 4096;
pub const MAX_INSTRUCTION: usize = 15;
/// Setting up a decoder costs as much as decoding, so one serves this many bytes.
const WINDOW: usize = 49;

/// Where control goes after an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Next,
    Jump(Addr),
    Branch(Addr),
    Call(Addr),
    IndirectJump,
    IndirectCall,
    Return,
    /// Must run at its own address: system calls, traps, transactions and rare forms of branch.
    Stay,
}

/// One original instruction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Insn {
    pub decoded: Instruction,
    bytes: [u8; MAX_INSTRUCTION],
    displacement_offset: u8,
}

impl Insn {
    pub fn at(&self) -> Addr {
        Addr(self.decoded.ip())
    }

    pub fn next(&self) -> Addr {
        Addr(self.decoded.next_ip())
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.decoded.len()]
    }

    /// The address that a RIP-relative operand names.
    pub fn rip_target(&self) -> Option<Addr> {
        self.decoded.is_ip_rel_memory_operand().then(|| Addr(self.decoded.ip_rel_memory_address()))
    }

    /// The global variable that it accesses: a RIP-relative operand with no segment base.
    pub fn slot(&self) -> Option<Addr> {
        self.rip_target()
            .filter(|_| !matches!(self.decoded.segment_prefix(), Register::FS | Register::GS))
    }

    pub(crate) fn displacement_offset(&self) -> usize {
        self.displacement_offset.into()
    }

    /// Padding, or a landing mark that Linux does not enforce in user mode.
    pub fn does_nothing(&self) -> bool {
        matches!(self.decoded.mnemonic(), Mnemonic::Nop | Mnemonic::Endbr64)
    }

    pub fn flow(&self) -> Flow {
        let decoded = &self.decoded;
        if decoded.is_privileged() || decoded.memory_base() == Register::EIP {
            return Flow::Stay;
        }
        let near = decoded.op0_kind() == OpKind::NearBranch64;
        let target = Addr(decoded.near_branch_target());
        match (decoded.flow_control(), decoded.code()) {
            (FlowControl::Next, _) => Flow::Next,
            (FlowControl::UnconditionalBranch, _) if near => Flow::Jump(target),
            (FlowControl::ConditionalBranch, _) if near && decoded.is_jcc_short_or_near() => {
                Flow::Branch(target)
            }
            (_, Opcode::Call_rel32_64) => Flow::Call(target),
            (_, Opcode::Jmp_rm64) => Flow::IndirectJump,
            (_, Opcode::Call_rm64) => Flow::IndirectCall,
            (_, Opcode::Retnq | Opcode::Retnq_imm16) => Flow::Return,
            _ => Flow::Stay,
        }
    }

    /// Where it can go on in the same frame, as far as its bytes tell. A call is taken to return.
    pub fn successors(&self) -> impl Iterator<Item = Addr> + use<> {
        let decoded = &self.decoded;
        let jumps = decoded.op0_kind() == OpKind::NearBranch64 && !decoded.is_call_near();
        let ends = matches!(
            decoded.flow_control(),
            FlowControl::UnconditionalBranch
                | FlowControl::IndirectBranch
                | FlowControl::Return
                | FlowControl::Exception
        ) || matches!(decoded.mnemonic(), Mnemonic::Hlt | Mnemonic::Int3);
        let target = jumps.then(|| Addr(decoded.near_branch_target()));
        (!ends).then(|| self.next()).into_iter().chain(target)
    }
}

type Page = Option<Box<[u8; PAGE_SIZE as usize]>>;

/// Reads each page of code once, and only when it is needed, since reading faults it in.
pub struct Code<'a> {
    pub program: Program<'a>,
    pages: RefCell<FxHashMap<u64, Page>>,
}

impl<'a> Code<'a> {
    pub fn new(program: Program<'a>) -> Self {
        Self { program, pages: RefCell::default() }
    }

    /// The valid instruction at `at`, if all of it lies in a module's code.
    pub fn decode(&self, at: Addr) -> Option<Insn> {
        let mut first = None;
        self.decode_while(at, |insn| {
            first = Some(*insn);
            false
        });
        first
    }

    /// Decodes from `at` on, while the instructions are valid and `goes_on` asks for the next.
    pub fn decode_while(&self, mut at: Addr, mut goes_on: impl FnMut(&Insn) -> bool) {
        while let Some(module) = self.program.module_at(at)
            && let Some(segment) = module.code.iter().find(|code| code.contains(&at))
        {
            // Instructions start in this window, and the last may reach beyond it.
            let room = (PAGE_SIZE - at.0 % PAGE_SIZE).min(module.extent.end - at);
            let starts = WINDOW.min(room as usize);
            let wanted = (segment.end - at).min((starts + MAX_INSTRUCTION - 1) as u64) as usize;
            let mut window = [0; WINDOW + MAX_INSTRUCTION];
            let length = self.read_some(at, &mut window[..wanted]);
            // AMD's reading of an operand-size prefix turns such branches into forms that stay.
            let mut decoder = Decoder::with_ip(64, &window[..length], at.0, DecoderOptions::AMD);
            let mut insn = Insn::default();
            while decoder.position() < starts.min(wanted) {
                insn.bytes.copy_from_slice(&window[decoder.position()..][..MAX_INSTRUCTION]);
                decoder.decode_out(&mut insn.decoded);
                insn.displacement_offset = match insn.decoded.is_ip_rel_memory_operand() {
                    true => decoder.get_constant_offsets(&insn.decoded).displacement_offset() as u8,
                    false => 0,
                };
                if insn.decoded.is_invalid() || !goes_on(&insn) {
                    return;
                }
            }
            at = insn.next();
        }
    }

    /// The only target of an indirect branch that goes through a constant slot.
    pub fn bound_target(&self, insn: &Insn) -> Option<Addr> {
        self.program.constant_pointer(insn.slot()?)
    }

    /// Fills `into` with the bytes that decoding sees at `at`, and says whether all could be read.
    pub fn read(&self, at: Addr, into: &mut [u8]) -> bool {
        self.read_some(at, into) == into.len()
    }

    /// Says how many bytes could be read.
    fn read_some(&self, at: Addr, into: &mut [u8]) -> usize {
        let mut done = 0;
        while done < into.len()
            && let length @ 1.. = self.read_within_page(at + done as u64, &mut into[done..])
        {
            done += length;
        }
        done
    }

    /// Whether the program still holds every page of `range` as it was read.
    pub fn is_current(&self, range: &std::ops::Range<Addr>) -> bool {
        let mut now = [0; PAGE_SIZE as usize];
        self.pages.borrow().iter().filter(|(start, _)| range.contains(&Addr(**start))).all(
            |(&start, page)| {
                self.program.memory.read(Addr(start), &mut now) && page.as_deref() == Some(&now)
            },
        )
    }

    fn read_within_page(&self, at: Addr, into: &mut [u8]) -> usize {
        let offset = at.0 % PAGE_SIZE;
        let mut pages = self.pages.borrow_mut();
        let page = pages.entry(at.0 - offset).or_insert_with_key(|&start| {
            let mut page = Box::new([0; PAGE_SIZE as usize]);
            self.program.memory.read(Addr(start), &mut page[..]).then_some(page)
        });
        let Some(page) = page else { return 0 };
        let rest = &page[offset as usize..];
        let length = rest.len().min(into.len());
        into[..length].copy_from_slice(&rest[..length]);
        length
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::{Memory, Module};

    const START: Addr = Addr(0x10_0000);

    struct Bytes(Vec<u8>);

    impl Memory for Bytes {
        fn read(&self, at: Addr, into: &mut [u8]) -> bool {
            let bytes = self.0.get((at - START) as usize..).and_then(|it| it.get(..into.len()));
            bytes.map(|bytes| into.copy_from_slice(bytes)).is_some()
        }
    }

    /// Gives `check` random bytes of code, which end within a page, and where they start.
    pub fn with_random_code(pages: u64, check: impl FnOnce(&Code, Addr, &[u8])) {
        let mut memory = Bytes(vec![0; (pages * PAGE_SIZE) as usize]);
        fastrand::Rng::with_seed(1).fill(&mut memory.0);
        let bytes = &memory.0[..memory.0.len() - 100];
        let extent = START..START + bytes.len() as u64;
        let modules = [Module { code: vec![extent.clone()], extent, ..Module::default() }];
        let program = Program { modules: &modules, memory: &memory, generates_code: false };
        check(&Code::new(program), START, bytes);
    }

    #[test]
    fn windows_and_pages_do_not_show_in_what_is_decoded() {
        with_random_code(3, |code, start, bytes| {
            for offset in 0..bytes.len() {
                let (at, mut decoded) = (start + offset as u64, Vec::new());
                code.decode_while(at, |insn| {
                    assert_eq!(
                        insn.bytes(),
                        &bytes[(insn.at() - start) as usize..][..insn.decoded.len()]
                    );
                    decoded.push((insn.at().0, insn.decoded));
                    true
                });
                let plain = Decoder::with_ip(64, &bytes[offset..], at.0, DecoderOptions::AMD);
                let valid = plain.into_iter().take_while(|insn| !insn.is_invalid());
                assert_eq!(decoded, Vec::from_iter(valid.map(|insn| (insn.ip(), insn))));
            }
        });
    }
}
