//! Encodes instructions, picks the shortest branches that reach, and records where each came from.

use super::unwind::{self, Row, Rule};
use crate::code::{Insn, MAX_INSTRUCTION};
use crate::image::Mapping;
use crate::{Addr, CopyAddr, Image, Placement};
use iced_x86::{Code, ConditionCode, Encoder, IcedError, Instruction, MemoryOperand, Register};
use rustc_hash::FxHashMap;

/// The most code that one image may hold. Reach is judged from its start, with this much to spare.
pub const MAX_CODE_SIZE: u64 = 32 << 20;

/// The bytes below rsp that a function may use, and added code must not.
pub const RED_ZONE: u16 = 128;

/// The registers that added code may borrow, in the order in which it pushes them.
pub const SPILLED: [Register; 5] =
    [Register::RCX, Register::RAX, Register::RDX, Register::RSI, Register::RDI];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Label(Label),
    Original(Addr),
}

/// How the state before an emitted instruction relates to the original program's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    pub at: Addr,
    /// Whether the state is just what the original has at `at`.
    pub exact: bool,
    /// How far rsp lies below the original's.
    pub stack: u16,
    /// For a call, the address that the original would push.
    pub returns_to: Option<Addr>,
    /// How many of [`SPILLED`] have been pushed, and lie on top of the stack.
    pub spills: u8,
    /// Set in a routine that stands for no original code, to the bytes that its `ret` pops.
    /// `stack` then counts from its return address.
    pub pops: Option<u16>,
}

impl Origin {
    pub fn exact(at: Addr) -> Self {
        Self { at, exact: true, stack: 0, returns_to: None, spills: 0, pops: None }
    }

    /// In the middle of the instructions that stand for the one at `at`.
    pub fn inside(at: Addr) -> Self {
        Self { exact: false, ..Self::exact(at) }
    }

    pub fn calling(self, returns_to: Addr) -> Self {
        Self { returns_to: Some(returns_to), ..self }
    }
}

/// What an instruction's relative field refers to.
#[derive(Clone, Copy)]
enum Reference {
    None,
    Address(u64),
    Label(Label),
    Literal(usize),
}

struct Item {
    bytes: [u8; MAX_INSTRUCTION],
    size: u8,
    /// Where the relative field starts. A two-byte branch has one byte of it, all else four.
    field: u8,
    reference: Reference,
    origin: Origin,
}

pub struct Assembler {
    placement: Placement,
    items: Vec<Item>,
    /// The item that each label stands before.
    labels: Vec<Option<usize>>,
    literals: FxHashMap<u64, usize>,
    /// Conditional exits that need a longer jump, which goes behind all other code.
    far_exits: Vec<(Label, Origin)>,
    encoder: Encoder,
}

/// An image with no patches or symbols yet, and where its labels fell.
pub struct Assembled {
    pub image: Image,
    labels: Vec<Option<usize>>,
}

impl Assembled {
    /// The index in [`Image::map`] of the instruction after `label`.
    pub fn index(&self, label: Label) -> usize {
        self.labels[label.0].expect("every label in use is bound")
    }

    /// The address of the instruction with that index, or of the end of the last one.
    pub fn address(&self, index: usize) -> CopyAddr {
        let image = &self.image;
        image
            .map
            .get(index)
            .map_or(image.placement.code + image.text_size as u64, |mapping| mapping.at)
    }
}

/// Whether a 32-bit displacement from anywhere in an image at `placement` reaches `at`.
pub fn reaches(placement: Placement, at: Addr) -> bool {
    at.0.abs_diff(placement.code.0) < (1 << 31) - MAX_CODE_SIZE
}

/// A RIP-relative operand that names `at`.
pub fn rip_operand(at: u64) -> MemoryOperand {
    MemoryOperand::with_base_displ(Register::RIP, at as i64)
}

impl Assembler {
    pub fn new(placement: Placement) -> Self {
        let (items, labels, far_exits) = (Vec::new(), Vec::new(), Vec::new());
        Self {
            placement,
            items,
            labels,
            literals: FxHashMap::default(),
            far_exits,
            encoder: Encoder::new(64),
        }
    }

    pub fn reaches(&self, at: Addr) -> bool {
        reaches(self.placement, at)
    }

    pub fn label(&mut self) -> Label {
        self.labels.push(None);
        Label(self.labels.len() - 1)
    }

    pub fn bind(&mut self, label: Label) {
        self.labels[label.0] = Some(self.items.len());
    }

    /// A new label, bound before the next instruction.
    pub fn here(&mut self) -> Label {
        let label = self.label();
        self.bind(label);
        label
    }

    /// The original bytes. A RIP-relative operand keeps its target, which must be within reach.
    pub fn copy(&mut self, origin: Origin, insn: &Insn) {
        let reference = insn.rip_target().map_or(Reference::None, |at| Reference::Address(at.0));
        self.push(origin, insn.bytes(), insn.displacement_offset(), reference);
    }

    /// A new instruction that is no direct branch. A RIP-relative operand must be within reach.
    pub fn instruction(&mut self, origin: Origin, instruction: Instruction) {
        let reference = match instruction.is_ip_rel_memory_operand() {
            true => Reference::Address(instruction.ip_rel_memory_address()),
            false => Reference::None,
        };
        self.encode(origin, instruction, reference);
    }

    /// The same, straight from one of [`Instruction`]'s constructors.
    pub fn add(&mut self, origin: Origin, instruction: Result<Instruction, IcedError>) {
        self.instruction(origin, instruction.expect("the operands suit the opcode"));
    }

    /// Moves rsp and keeps the flags.
    pub fn move_stack(&mut self, origin: Origin, bytes: i64) {
        let moved = MemoryOperand::with_base_displ(Register::RSP, bytes);
        self.add(origin, Instruction::with2(Code::Lea_r64_m, Register::RSP, moved));
    }

    /// Pushes all of [`SPILLED`], and gives the origin of what follows.
    pub fn spill(&mut self, mut origin: Origin) -> Origin {
        for register in SPILLED {
            self.add(origin, Instruction::with1(Code::Push_r64, register));
            (origin.stack, origin.spills) = (origin.stack + 8, origin.spills + 1);
        }
        origin
    }

    /// Pops them again.
    pub fn unspill(&mut self, mut origin: Origin) -> Origin {
        for register in SPILLED.into_iter().rev() {
            self.add(origin, Instruction::with1(Code::Pop_r64, register));
            (origin.stack, origin.spills) = (origin.stack - 8, origin.spills - 1);
        }
        origin
    }

    /// An instruction with the opcode and register given, whose memory operand holds `value`.
    pub fn with_literal(
        &mut self,
        origin: Origin,
        code: Code,
        register: Option<Register>,
        value: u64,
    ) {
        let operand = rip_operand(self.placement.code.0);
        let instruction = match register {
            Some(register) => Instruction::with2(code, register, operand),
            None => Instruction::with1(code, operand),
        };
        let next = self.literals.len();
        let literal = *self.literals.entry(value).or_insert(next);
        self.encode(
            origin,
            instruction.expect("the opcode takes a memory operand"),
            Reference::Literal(literal),
        );
    }

    /// Code that refers to nothing outside itself. The map does not tell its instructions apart.
    pub fn bytes(&mut self, origin: Origin, code: &[u8]) {
        code.chunks(MAX_INSTRUCTION).for_each(|part| self.push(origin, part, 0, Reference::None));
    }

    /// Up to 15 bytes that trap.
    pub fn pad(&mut self, origin: Origin, size: usize) {
        self.bytes(origin, &[0xcc; MAX_INSTRUCTION][..size]);
    }

    pub fn jump(&mut self, origin: Origin, to: Place) {
        match to {
            Place::Label(label) => self.push(origin, &[0xeb, 0], 1, Reference::Label(label)),
            Place::Original(at) if self.reaches(at) => {
                self.push(origin, &[0xe9, 0, 0, 0, 0], 1, Reference::Address(at.0))
            }
            Place::Original(at) => self.with_literal(origin, Code::Jmp_rm64, None, at.0),
        }
    }

    pub fn branch(&mut self, origin: Origin, condition: ConditionCode, to: Place) {
        // The conditions are numbered from one, in the order of their opcodes.
        let condition_bits = condition as u8 - ConditionCode::o as u8;
        match to {
            Place::Label(label) => {
                self.push(origin, &[0x70 | condition_bits, 0], 1, Reference::Label(label))
            }
            Place::Original(at) if self.reaches(at) => {
                self.push(
                    origin,
                    &[0x0f, 0x80 | condition_bits, 0, 0, 0, 0],
                    2,
                    Reference::Address(at.0),
                );
            }
            Place::Original(at) => {
                let stub = self.label();
                self.far_exits.push((stub, Origin::exact(at)));
                self.branch(origin, condition, Place::Label(stub));
            }
        }
    }

    pub fn call(&mut self, origin: Origin, to: Place) {
        match to {
            Place::Label(label) => {
                self.push(origin, &[0xe8, 0, 0, 0, 0], 1, Reference::Label(label))
            }
            Place::Original(at) if self.reaches(at) => {
                self.push(origin, &[0xe8, 0, 0, 0, 0], 1, Reference::Address(at.0))
            }
            Place::Original(at) => self.with_literal(origin, Code::Call_rm64, None, at.0),
        }
    }

    fn encode(&mut self, origin: Origin, instruction: Instruction, reference: Reference) {
        self.encoder
            .encode(&instruction, self.placement.code.0)
            .expect("only encodable instructions are built");
        let field = self.encoder.get_constant_offsets().displacement_offset();
        let bytes = self.encoder.take_buffer();
        self.push(origin, &bytes, field, reference);
    }

    fn push(&mut self, origin: Origin, bytes: &[u8], field: usize, reference: Reference) {
        let mut item = Item {
            bytes: [0; MAX_INSTRUCTION],
            size: bytes.len() as u8,
            field: field as u8,
            reference,
            origin,
        };
        item.bytes[..bytes.len()].copy_from_slice(bytes);
        self.items.push(item);
    }

    /// Widens branches until all reach, and gives the offset of each item and of the end.
    fn relax(&mut self) -> Vec<usize> {
        loop {
            let mut offsets = vec![0];
            for item in &self.items {
                offsets.push(offsets[offsets.len() - 1] + usize::from(item.size));
            }
            let mut settled = true;
            for (item, &end) in self.items.iter_mut().zip(&offsets[1..]) {
                let (Reference::Label(label), 2) = (item.reference, item.size) else { continue };
                let target = offsets[self.labels[label.0].expect("every label in use is bound")];
                if i8::try_from(target as i64 - end as i64).is_err() {
                    let opcode: &[u8] =
                        if item.bytes[0] == 0xeb { &[0xe9] } else { &[0x0f, item.bytes[0] + 0x10] };
                    item.bytes[..opcode.len()].copy_from_slice(opcode);
                    (item.field, item.size) = (opcode.len() as u8, opcode.len() as u8 + 4);
                    settled = false;
                }
            }
            if settled {
                return offsets;
            }
        }
    }

    /// `None` if the code would pass [`MAX_CODE_SIZE`].
    pub fn finish(mut self) -> Option<Assembled> {
        for (stub, origin) in std::mem::take(&mut self.far_exits) {
            self.bind(stub);
            self.jump(origin, Place::Original(origin.at));
        }
        let offsets = self.relax();
        let text_size = offsets[self.items.len()];
        // Constants get cache lines of their own.
        let pool = text_size.next_multiple_of(64);
        let mut code = vec![0xcc; pool + 8 * self.literals.len()];
        if code.len() as u64 > MAX_CODE_SIZE {
            return None;
        }
        for (value, index) in &self.literals {
            code[pool + 8 * index..][..8].copy_from_slice(&value.to_le_bytes());
        }

        let base = self.placement.code;
        let (mut map, mut rows) = (Vec::new(), Vec::new());
        for (item, &offset) in self.items.iter().zip(&offsets) {
            let (size, origin, at) = (usize::from(item.size), item.origin, base + offset as u64);
            let bytes = &mut code[offset..offset + size];
            bytes.copy_from_slice(&item.bytes[..size]);
            let target = match item.reference {
                Reference::None => None,
                Reference::Address(address) => Some(address),
                Reference::Label(label) => Some(
                    base.0
                        + offsets[self.labels[label.0].expect("every label in use is bound")]
                            as u64,
                ),
                Reference::Literal(index) => Some(base.0 + (pool + 8 * index) as u64),
            };
            if let Some(target) = target {
                let distance = i32::try_from(target.wrapping_sub(at.0 + size as u64) as i64)
                    .expect("reach was checked");
                let width = if size == 2 { 1 } else { 4 };
                bytes[item.field.into()..][..width]
                    .copy_from_slice(&distance.to_le_bytes()[..width]);
            }
            map.push(Mapping { at, origin: origin.at, exact: origin.exact });
            let rule = match (origin.pops, origin.returns_to) {
                (Some(pops), _) => Rule::Return(pops),
                (None, Some(returns_to)) => Rule::Call(returns_to),
                (None, None) => Rule::Offset(origin.at.0.wrapping_sub(at.0) as i64),
            };
            rows.push(Row { at, rule, stack: origin.stack, spills: origin.spills });
        }
        let unwind = unwind::table(self.placement.unwind, &rows, base + text_size as u64);
        let image =
            Image { placement: self.placement, code, text_size, unwind, map, ..Image::default() };
        Some(Assembled { image, labels: self.labels })
    }
}
