//! Reads the unwind table as an unwinder does, and checks it at every instruction.
//!
//! Each frame must forward to the original instruction with all registers as they are. It must be a
//! signal frame, or the unwinder would look one byte before that instruction.

use crate::Cause;
use crate::emitted::{Emitted, Index};
use crate::objection::Finding;
use crate::simulation::{Proof, Role};
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, EhFrame, EhFrameHdr, EndianSlice, FrameDescriptionEntry,
    LittleEndian, Operation, Pointer, RegisterRule, UnwindContext, UnwindSection, UnwindTableRow,
    X86_64, constants as dw,
};

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

/// The version and the encodings for which libgcc searches the header's table.
const HEADER: [u8; 4] = [
    1,
    dw::DW_EH_PE_pcrel.0 | dw::DW_EH_PE_sdata4.0,
    dw::DW_EH_PE_udata4.0,
    dw::DW_EH_PE_datarel.0 | dw::DW_EH_PE_sdata4.0,
];

fn require(holds: bool, otherwise: &'static str) -> Result<(), Cause> {
    if holds { Ok(()) } else { Err(Cause::Unwind(otherwise)) }
}

pub fn check(emitted: &Emitted, proof: &Proof) -> Result<(), Finding> {
    let (base, bytes) = (emitted.image.placement.unwind.0, &emitted.image.unwind[..]);
    require(bytes.starts_with(&HEADER), "has a header that cannot be searched")?;
    require(bytes.ends_with(&[0; 4]), "has no terminator")?;
    let bases = BaseAddresses::default().set_eh_frame_hdr(base);
    let header = EhFrameHdr::new(bytes, LittleEndian).parse(&bases, 8)?;
    let start = header.eh_frame_ptr().direct()?;
    let frames = (start.checked_sub(base).and_then(|offset| bytes.get(offset as usize..)))
        .ok_or(Cause::Unwind("has a header that points outside it"))?;
    let (frames, bases) = (EhFrame::new(frames, LittleEndian), bases.set_eh_frame(start));
    let table = header.table();
    let mut listed = table.as_ref().map(|table| table.iter(&bases));
    let mut next_listed = || listed.as_mut().map_or(Ok(None), |listed| listed.next());

    let (mut context, mut entries) = (UnwindContext::new(), frames.entries(&bases));
    let (mut covered, mut index) = (emitted.text.start.0, 0);
    while let Some(entry) = entries.next()? {
        let CieOrFde::Fde(entry) = entry else { continue };
        let entry = entry.parse(EhFrame::cie_from_offset)?;
        let listing = (Pointer::Direct(covered), Pointer::Direct(start + entry.offset() as u64));
        require(entry.initial_address() == covered, "leaves a gap in the code")?;
        require(next_listed()? == Some(listing), "has a header that does not list its entries")?;
        check_entry(&entry)?;
        covered = entry.end_address();

        let mut rows = entry.rows(&frames, &bases, &mut context)?;
        while let Some(row) = rows.next_row()? {
            require(row.end_address() <= covered, "has a row beyond its entry")?;
            let forward = Forward::of(row, &frames, &entry);
            while let Some(insn) = emitted.insns.get(index).filter(|i| i.ip() < row.end_address()) {
                require(insn.next_ip() <= row.end_address(), "changes inside an instruction")
                    .and_then(|()| forward.clone()?.check(emitted, proof, index))
                    .map_err(|cause| emitted.blame(index, cause))?;
                index += 1;
            }
        }
    }
    require(next_listed()?.is_none(), "has a header that lists more than its entries")?;
    let whole = covered == emitted.text.end.0 && index == emitted.insns.len();
    Ok(require(whole, "does not end where the code ends")?)
}

fn check_entry(entry: &FrameDescriptionEntry<Bytes>) -> Result<(), Cause> {
    require(entry.initial_address() < entry.end_address(), "has an empty entry")?;
    require(entry.is_signal_trampoline(), "has an entry that is no signal frame")?;
    require(entry.cie().return_address_register() == X86_64::RA, "has the wrong return column")?;
    require(entry.personality().is_none() && entry.lsda().is_none(), "has exception handlers")
}

/// One row: the caller's address is `offset`, plus this frame's if `relative`.
#[derive(Clone, Copy)]
struct Forward {
    relative: bool,
    offset: u64,
    /// The canonical frame address less rsp.
    cfa: i64,
}

impl Forward {
    fn of(
        row: &UnwindTableRow<usize>,
        frames: &EhFrame<Bytes>,
        entry: &FrameDescriptionEntry<Bytes>,
    ) -> Result<Self, Cause> {
        // A register's value in the caller, as a register of this frame, if any, and an offset.
        let value = |register| {
            let RegisterRule::ValExpression(expression) = row.register(register)? else {
                return None;
            };
            let mut bytes = expression.get(frames).ok()?.0;
            let value = match Operation::parse(&mut bytes, entry.cie().encoding()).ok()? {
                Operation::RegisterOffset { register, offset, .. } => {
                    (Some(register), offset as u64)
                }
                Operation::UnsignedConstant { value } => (None, value),
                _ => return None,
            };
            bytes.is_empty().then_some(value)
        };
        require(value(X86_64::RSP) == Some((Some(X86_64::RSP), 0)), "gives the wrong rsp")?;
        require(row.registers().count() == 2, "changes other registers")?;
        require(row.saved_args_size() == 0, "pops arguments")?;
        let &CfaRule::RegisterAndOffset { register: X86_64::RSP, offset: cfa } = row.cfa() else {
            return Err(Cause::Unwind("has a frame address that does not follow rsp"));
        };
        match value(X86_64::RA) {
            Some((base @ (None | Some(X86_64::RA)), offset)) => {
                Ok(Self { relative: base.is_some(), offset, cfa })
            }
            _ => Err(Cause::Unwind("has no rule for the original address")),
        }
    }

    fn check(self, emitted: &Emitted, proof: &Proof, index: Index) -> Result<(), Cause> {
        let (insn, origin) = (&emitted.insns[index], emitted.origin(index).0);
        let from = |at: u64| self.offset.wrapping_add(if self.relative { at } else { 0 });
        let (right, cfa) = match proof.steps[index].role {
            // A callee unwinds to the call's end, and natively the byte before that is looked up.
            Role::Call(returns_to) => {
                let last = returns_to.0.wrapping_sub(1);
                (from(insn.next_ip()) == last && (origin..=last).contains(&from(insn.ip())), 0..=0)
            }
            // Only a signal unwinds here. One byte more tells this frame from the original's.
            _ => (from(insn.ip()) == origin, 0..=1),
        };
        require(right, "gives the wrong original address")?;
        require(cfa.contains(&self.cfa), "gives the wrong frame address")
    }
}
