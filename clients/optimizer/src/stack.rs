//! Follows the stack and frame pointers through a function, to find its return address.

use crate::code::{Flow, Insn};
use iced_x86::{Code as Opcode, Mnemonic, OpKind, Register};

/// How far rsp and rbp lie below the return address, where that is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heights {
    pub rsp: Option<i64>,
    pub rbp: Option<i64>,
}

/// A quick test that rules out most instructions: the rest neither use nor change rsp or rbp.
pub fn may_use(insn: &Insn) -> bool {
    let decoded = &insn.decoded;
    let named = [decoded.memory_base(), decoded.op0_register(), decoded.op1_register()];
    decoded.is_stack_instruction()
        || named.iter().any(|it| matches!(it.full_register(), Register::RSP | Register::RBP))
}

impl Heights {
    pub const ENTRY: Self = Self { rsp: Some(0), rbp: None };
    pub const UNKNOWN: Self = Self { rsp: None, rbp: None };

    fn of(self, register: Register) -> Option<i64> {
        match register {
            Register::RSP => self.rsp,
            Register::RBP => self.rbp,
            _ => None,
        }
    }

    /// The height of the address in the memory operand.
    fn of_operand(self, insn: &Insn) -> Option<i64> {
        let decoded = &insn.decoded;
        let base =
            self.of(decoded.memory_base()).filter(|_| decoded.memory_index() == Register::None)?;
        Some(base.wrapping_sub(decoded.memory_displacement64() as i64))
    }

    /// What holds on both of two paths.
    pub fn meet(self, other: Self) -> Self {
        let same = |a: Option<i64>, b| a.filter(|_| a == b);
        Self { rsp: same(self.rsp, other.rsp), rbp: same(self.rbp, other.rbp) }
    }

    /// The heights after `insn`. A call is taken to come back with both unchanged.
    pub fn after(mut self, insn: &Insn) -> Self {
        let decoded = &insn.decoded;
        match decoded.code() {
            Opcode::Leaveq => {
                return Self { rsp: self.rbp.map(|height| height.wrapping_sub(8)), rbp: None };
            }
            Opcode::Enterq_imm16_imm8 | Opcode::Enterw_imm16_imm8 | Opcode::Leavew => {
                return Self::UNKNOWN;
            }
            _ if matches!(insn.flow(), Flow::Call(_) | Flow::IndirectCall) => return self,
            _ => {}
        }
        let register = |operand| {
            (decoded.op_kind(operand) == OpKind::Register).then(|| decoded.op_register(operand))
        };
        let immediate = || decoded.try_immediate(1).ok().map(|value| value as i64);
        let destination = register(0).unwrap_or(Register::None);
        let (written, height) = match decoded.mnemonic() {
            Mnemonic::Push | Mnemonic::Cmp | Mnemonic::Test => ([None, None], None),
            Mnemonic::Xchg | Mnemonic::Xadd | Mnemonic::Mulx => ([register(0), register(1)], None),
            Mnemonic::Mov => ([register(0), None], register(1).and_then(|source| self.of(source))),
            Mnemonic::Lea => ([register(0), None], self.of_operand(insn)),
            Mnemonic::Add => (
                [register(0), None],
                self.of(destination).zip(immediate()).map(|(h, n)| h.wrapping_sub(n)),
            ),
            Mnemonic::Sub => (
                [register(0), None],
                self.of(destination).zip(immediate()).map(|(h, n)| h.wrapping_add(n)),
            ),
            _ => ([register(0), None], None),
        };
        self.rsp =
            self.rsp.map(|height| height.wrapping_sub(decoded.stack_pointer_increment().into()));
        for register in written.into_iter().flatten() {
            let height = height.filter(|_| register.is_gpr64());
            match register.full_register() {
                Register::RSP => self.rsp = height,
                Register::RBP => self.rbp = height,
                _ => {}
            }
        }
        self
    }

    /// Whether `insn` reads or writes the return address, or takes a pointer that leads to it.
    pub fn exposes_return_address(self, insn: &Insn) -> bool {
        let decoded = &insn.decoded;
        if insn.flow() == Flow::Return {
            return false;
        }
        // A frame pointer lies right below the return address, at the link to the caller's frame.
        let frame_pointer = self.rbp == Some(8);
        let operand = self.of_operand(insn).is_some_and(|height| {
            let size = decoded.memory_size().size().max(1) as i64;
            let frame_link =
                frame_pointer && height == 8 && decoded.op0_register() != Register::RSP;
            frame_link || (-7..size).contains(&height)
        });
        let popped = decoded.stack_pointer_increment() > 0
            && decoded.code() != Opcode::Leaveq
            && self.rsp == Some(0);
        let pushed = decoded.mnemonic() == Mnemonic::Push
            && self.rsp.is_some_and(|height| (-15..0).contains(&height));
        let copied = decoded.mnemonic() == Mnemonic::Mov
            && decoded.op1_kind() == OpKind::Register
            && match decoded.op1_register() {
                Register::RSP => self.rsp == Some(0),
                Register::RBP => frame_pointer && decoded.op0_register() != Register::RSP,
                _ => false,
            };
        operand || popped || pushed || copied
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::code::tests::with_random_code;

    #[test]
    fn what_the_quick_test_rules_out_has_no_effect() {
        with_random_code(100, |code, start, bytes| {
            let insns = (0..bytes.len() as u64).filter_map(|offset| code.decode(start + offset));
            let ruled_out: Vec<Insn> = insns.filter(|insn| !may_use(insn)).collect();
            assert!(ruled_out.len() > bytes.len() / 2);
            for heights in [Heights::ENTRY, Heights { rsp: Some(-8), rbp: Some(8) }] {
                for insn in &ruled_out {
                    assert_eq!(heights.after(insn), heights, "{}", insn.decoded);
                    assert!(!heights.exposes_return_address(insn), "{}", insn.decoded);
                }
            }
        });
    }
}
