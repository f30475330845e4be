//! Shows `dlsym` and its kin their true caller, even where a call from a copy reaches them.
//!
//! The optimizer leaves the calls that it knows of in the original code. But any pointer may lead to
//! one of these functions later, so each gets a redirect to a stub that restores its return address.
//! Returning to the original code is always right.

use crate::arena::CALLER_STUBS;
use crate::error::{Error, Result};
use crate::loader::{Layout, Object};
use crate::modules::{addresses, why_left_alone};
use crate::symbols::{ASK_THE_LOADER, Kind};
use crate::unwinder::{END, OBJECT_SIZE, START, TABLE};
use crate::{PAGE, Target};
use dynopt_optimizer::code::{Code, Insn};
use dynopt_optimizer::emit::{Assembler, Label, Origin, Place, RED_ZONE, SPILLED};
use dynopt_optimizer::image::Redirect;
use dynopt_optimizer::{Addr, CopyAddr, Module, Placement, Program, redirect};
use iced_x86::Register::{RDI, RSI, RSP};
use iced_x86::{Code as Op, Instruction, MemoryOperand};
use std::collections::BTreeMap;

const SIZE: usize = 224;
/// The C library's, and those of two libraries that stand in for them.
const MAX_SITES: usize = 12;

std::arch::global_asm!(
    include_str!("callers.s"),
    SIZE = const SIZE,
    OBJECT_SIZE = const OBJECT_SIZE,
    START = const START,
    END = const END,
    TABLE = const TABLE,
);

// SAFETY: `callers.s` defines this as exactly `SIZE` constant bytes.
unsafe extern "C" {
    #[link_name = "dynopt_restore_caller"]
    safe static RESTORE_CALLER: [u8; SIZE];
}

/// An instruction that runs before its function looks at the return address.
pub(crate) struct Site {
    pub insn: Insn,
    /// How far rsp lies below the return address there.
    height: i32,
}

impl Target {
    /// Those in a library that stays loaded. The optimizer must leave them where they are.
    pub(crate) fn caller_sites(&self, object: &Object) -> Vec<Site> {
        if object.unloadable || object.is_main || why_left_alone(object).is_some() {
            return Vec::new();
        }
        let segments = object.elf.segments.iter().filter(|segment| segment.executable);
        let modules = [Module {
            extent: addresses(object.elf.extent.clone()),
            code: segments.map(|segment| addresses(segment.span.clone())).collect(),
            ..Module::default()
        }];
        let code = Code::new(Program { modules: &modules, memory: self, generates_code: false });
        let sites: BTreeMap<_, _> = (object.defined(Kind::CallerSensitive))
            .filter(|symbol| ASK_THE_LOADER.split(' ').any(|name| name == symbol.name))
            .filter_map(|symbol| redirect::in_prologue(&code, Addr(symbol.address)))
            .map(|(insn, height)| (insn.at(), Site { insn, height }))
            .collect();
        sites.into_values().collect()
    }

    /// Writes the stubs, which are the same each time, and gives the redirects that lead to them.
    pub(crate) fn caller_redirects(&self, layout: &Layout) -> Result<Vec<Redirect>> {
        let sites = layout.linked().flat_map(|object| self.caller_sites(object));
        let sites: Vec<Site> = sites.take(MAX_SITES).collect();
        let extent = |site: Option<&Site>| Some(&layout.object_at(site?.insn.at().0)?.elf.extent);
        let Some((first, last)) = extent(sites.first()).zip(extent(sites.last())) else {
            return Ok(Vec::new());
        };
        let room = match self.arena_near(&(first.start..last.end), |_| true) {
            Err(Error::NoGap(_)) => return Ok(Vec::new()),
            arena => arena?.part(CALLER_STUBS),
        };
        let (code, table) = (room.start..room.start + PAGE, room.start + PAGE..room.end);
        let mut asm =
            Assembler::new(Placement { code: CopyAddr(code.start), unwind: CopyAddr(table.start) });
        let routine = asm.here();
        asm.bytes(Origin { pops: Some(0), ..Origin::inside(sites[0].insn.at()) }, &RESTORE_CALLER);
        let objects = self.objects_at()?;
        let stubs: Vec<Label> =
            sites.iter().map(|site| site.stub(&mut asm, routine, objects)).collect();
        let assembled = asm.finish().ok_or(Error::Full("stubs"))?;
        self.write(code.start, &assembled.image.code)?;
        self.write(table.start, &assembled.image.unwind)?;
        self.add_object(&code, &table)?;
        let redirect = |(site, stub): (&Site, Label)| {
            redirect::over(&site.insn, assembled.address(assembled.index(stub)))
        };
        Ok(sites.iter().zip(stubs).map(redirect).collect())
    }
}

impl Site {
    /// Calls `routine` with all state kept, runs the instruction, and goes on behind it.
    fn stub(&self, asm: &mut Assembler, routine: Label, objects: u64) -> Label {
        let below = |stack, spills| Origin { stack, spills, ..Origin::inside(self.insn.at()) };
        let spilled = |count: usize| below(RED_ZONE + 8 + 8 * count as u16, count as u8);
        let on_stack = |offset: i64| MemoryOperand::with_base_displ(RSP, offset);
        let (start, red_zone) = (asm.here(), i64::from(RED_ZONE));
        asm.add(below(0, 0), Instruction::with2(Op::Lea_r64_m, RSP, on_stack(-red_zone)));
        asm.add(below(RED_ZONE, 0), Ok(Instruction::with(Op::Pushfq)));
        for (count, register) in SPILLED.into_iter().enumerate() {
            asm.add(spilled(count), Instruction::with1(Op::Push_r64, register));
        }
        let saved = spilled(SPILLED.len());
        let return_address = on_stack(i64::from(self.height) + i64::from(saved.stack));
        asm.add(saved, Instruction::with2(Op::Lea_r64_m, RDI, return_address));
        asm.add(saved, Instruction::with2(Op::Mov_r64_imm64, RSI, objects));
        asm.call(saved, Place::Label(routine));
        for (count, register) in SPILLED.into_iter().enumerate().rev() {
            asm.add(spilled(count + 1), Instruction::with1(Op::Pop_r64, register));
        }
        asm.add(spilled(0), Ok(Instruction::with(Op::Popfq)));
        asm.add(below(RED_ZONE, 0), Instruction::with2(Op::Lea_r64_m, RSP, on_stack(red_zone)));
        asm.copy(Origin::exact(self.insn.at()), &self.insn);
        asm.jump(Origin::exact(self.insn.next()), Place::Original(self.insn.next()));
        start
    }
}
