//! The unwind table: a forwarding frame for every instruction of the copy.
//!
//! Each frame says "the caller is the matching original instruction, with the same registers". The
//! unwinder goes on with the original function's own CFI and exception tables, so none are parsed.
//! The frames are marked as signal frames, which makes it take that address as it is.
//!
//! `callers.s` in the process crate reads these tables too, and knows only the operations used here.

use crate::{Addr, CopyAddr};
use gimli::constants as dw;

const RSP: u8 = 7;
const RIP: u8 = 16;
/// The numbers of [`super::SPILLED`].
const SPILLED: [u8; 5] = [2, 0, 1, 4, 5];
/// An unwinder runs an entry's rows from its start, so entries are kept short.
const ROWS_PER_ENTRY: usize = 24;
const HEADER_SIZE: usize = 12;

/// How to get the original address from an address in the copy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rule {
    Offset(i64),
    /// The last byte of the call that returns there, which is where an unwinder would look natively.
    Call(Addr),
    /// No forwarding: a routine's own return address, below the bytes that its `ret` pops.
    Return(u16),
}

#[derive(Clone, Copy)]
pub struct Row {
    pub at: CopyAddr,
    pub rule: Rule,
    /// How far rsp lies below the original's.
    pub stack: u16,
    pub spills: u8,
}

impl Row {
    /// libgcc tells frames apart by their CFA. Under a signal, the copy's frame and the original's
    /// would have the same one, so there the CFA is one byte off; rsp has a rule of its own.
    fn cfa_offset(&self) -> u64 {
        u64::from(self.stack) + u64::from(!matches!(self.rule, Rule::Call(_)))
    }

    /// How far rsp lies below the next frame's.
    fn depth(&self) -> i64 {
        i64::from(self.stack)
            + if let Rule::Return(pops) = self.rule { 8 + i64::from(pops) } else { 0 }
    }
}

/// `.eh_frame_hdr` and `.eh_frame`, to be placed at `base`, for code that ends at `end`.
pub fn table(base: CopyAddr, rows: &[Row], end: CopyAddr) -> Vec<u8> {
    let mut rows = rows.to_vec();
    rows.dedup_by_key(|row| (row.rule, row.stack, row.spills));
    let entries: Vec<&[Row]> = rows.chunks(ROWS_PER_ENTRY).collect();
    let frames = (HEADER_SIZE + 8 * entries.len()).next_multiple_of(8);
    let relative =
        |at: CopyAddr, offset: usize| ((at - (base + offset as u64)) as u32).to_le_bytes();
    let pc_relative = dw::DW_EH_PE_pcrel.0 | dw::DW_EH_PE_sdata4.0;

    let mut out =
        vec![1, pc_relative, dw::DW_EH_PE_udata4.0, dw::DW_EH_PE_datarel.0 | dw::DW_EH_PE_sdata4.0];
    out.extend((frames as u32 - 4).to_le_bytes());
    out.extend((entries.len() as u32).to_le_bytes());
    out.resize(frames, 0);
    record(&mut out, |out| {
        // Id, version, augmentation, code and data alignment, return column, augmentation data.
        out.extend([0, 0, 0, 0, 1, b'z', b'R', b'S', 0, 1, 0x78, RIP, 1, pc_relative]);
        out.extend([dw::DW_CFA_def_cfa.0, RSP, 0]);
        register_plus(out, RSP, 0);
    });
    for (index, rows) in entries.iter().enumerate() {
        let (start, offset) = (rows[0].at, out.len());
        let end = entries.get(index + 1).map_or(end, |next| next[0].at);
        out[HEADER_SIZE + 8 * index..][..4].copy_from_slice(&relative(start, 0));
        out[HEADER_SIZE + 8 * index + 4..][..4].copy_from_slice(&(offset as u32).to_le_bytes());
        record(&mut out, |out| {
            out.extend(((out.len() - frames) as u32).to_le_bytes());
            out.extend(relative(start, out.len()));
            out.extend(((end - start) as u32).to_le_bytes());
            out.push(0);
            write_rows(out, rows);
        });
    }
    out.extend([0; 4]);
    out
}

/// A CIE or an FDE: its length, what `fill` writes, and padding.
fn record(out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend([0; 4]);
    fill(out);
    out.resize(out.len().next_multiple_of(8), dw::DW_CFA_nop.0);
    let length = (out.len() - start - 4) as u32;
    out[start..start + 4].copy_from_slice(&length.to_le_bytes());
}

fn write_rows(out: &mut Vec<u8>, rows: &[Row]) {
    let (mut at, mut depth, mut cfa_offset, mut spills) = (rows[0].at, 0, 0, 0);
    for row in rows {
        match row.at - at {
            0 => {}
            step @ 1..64 => out.push(dw::DW_CFA_advance_loc.0 | step as u8),
            step => {
                out.push(dw::DW_CFA_advance_loc4.0);
                out.extend((step as u32).to_le_bytes());
            }
        }
        if row.cfa_offset() != cfa_offset {
            out.push(dw::DW_CFA_def_cfa_offset.0);
            leb128::write::unsigned(out, row.cfa_offset()).expect("a Vec takes any write");
        }
        if row.depth() != depth {
            register_plus(out, RSP, row.depth());
        }
        for (index, register) in (0..spills.max(row.spills)).zip(SPILLED) {
            match row.spills.checked_sub(index + 1) {
                Some(above) => saved_at(out, register, 8 * i64::from(above)),
                None => out.extend([dw::DW_CFA_same_value.0, register]),
            }
        }
        match row.rule {
            Rule::Offset(offset) => register_plus(out, RIP, offset),
            Rule::Return(_) => saved_at(out, RIP, row.stack.into()),
            Rule::Call(returns_to) => {
                out.extend([dw::DW_CFA_val_expression.0, RIP, 9, dw::DW_OP_const8u.0]);
                out.extend(returns_to.0.wrapping_sub(1).to_le_bytes());
            }
        }
        (at, depth, cfa_offset, spills) = (row.at, row.depth(), row.cfa_offset(), row.spills);
    }
}

/// The rule that `register` is its own value plus `offset` in the next frame.
fn register_plus(out: &mut Vec<u8>, register: u8, offset: i64) {
    expression(out, dw::DW_CFA_val_expression, register, register, offset);
}

/// The rule that the next frame's `register` is stored at rsp plus `offset`.
fn saved_at(out: &mut Vec<u8>, register: u8, offset: i64) {
    expression(out, dw::DW_CFA_expression, register, RSP, offset);
}

fn expression(out: &mut Vec<u8>, rule: dw::DwCfa, register: u8, base: u8, offset: i64) {
    out.extend([rule.0, register, 0, dw::DW_OP_breg0.0 + base]);
    let length_at = out.len() - 2;
    out[length_at] = 1 + leb128::write::signed(out, offset).expect("a Vec takes any write") as u8;
}
