//! Shows `dlsym` and its kin their true caller, even where a call from a copy reaches them.
//!
//! The optimizer leaves the calls that it knows of in the original code. But any pointer may lead to
//! one of these functions later, so each gets a redirect to a stub that restores its return address.
//! Returning to the original code is always right.

use crate::arena::CALLER_STUBS;
use crate::error::{Error, Result};
use crate::loader::{Layout, Object};
use crate::modules::outline;
use crate::symbols::{ASK_THE_LOADER, Kind};
use crate::unwinder::{END, OBJECT_SIZE, START, TABLE};
use crate::{PAGE, Target, span};
use dynopt_optimizer::code::{Code, Insn};
use dynopt_optimizer::emit::{Assembler, Label, Origin, Place, RED_ZONE};
use dynopt_optimizer::image::Redirect;
use dynopt_optimizer::{Addr, CopyAddr, Image, Placement, Program, redirect};
use iced_x86::Register::{RDI, RSI, RSP};
use iced_x86::{Code as Op, Instruction, MemoryOperand};
use std::collections::BTreeMap;

const SIZE: usize = 224;
/// The C library's, and those of two libraries that stand in for them.
const MAX_SITES: usize = 12;
/// The room for the unwind table of so many, behind their page of code.
const TABLE_SIZE: u64 = 3 * PAGE;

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
    height: u16,
}

impl Target {
    /// Those in a library that stays loaded. The optimizer must leave them where they are.
    pub(crate) fn caller_sites(&self, layout: &Layout, object: &Object) -> Vec<Site> {
        let mut entries = (object.defined(Kind::CallerSensitive))
            .filter(|symbol| ASK_THE_LOADER.split(' ').any(|name| name == symbol.name))
            .peekable();
        let module = entries.peek().map(|_| outline(layout, object));
        let module = module.filter(|it| !it.unloadable && !it.is_main && it.left_alone.is_none());
        let code =
            Code::new(Program { modules: module.as_slice(), memory: self, generates_code: false });
        let sites: BTreeMap<_, _> = entries
            .filter_map(|symbol| redirect::in_prologue(&code, Addr(symbol.address)))
            .map(|(insn, height)| (insn.at(), Site { insn, height }))
            .collect();
        sites.into_values().collect()
    }

    /// The redirects that lead to the stubs, which are written unless they are there.
    pub(crate) fn caller_redirects(&self, layout: &Layout) -> Result<Vec<Redirect>> {
        let sites = layout.linked().flat_map(|object| self.caller_sites(layout, object));
        let sites: Vec<Site> = sites.take(MAX_SITES).collect();
        let extent = |site: Option<&Site>| Some(&layout.object_at(site?.insn.at().0)?.elf.extent);
        let Some((first, last)) = extent(sites.first()).zip(extent(sites.last())) else {
            return Ok(Vec::new());
        };
        let room = match self.arena_near(&(first.start..last.end), |_| true) {
            Err(Error::NoGap(_)) => return Ok(Vec::new()),
            arena => arena?.part(CALLER_STUBS),
        };
        // A stub may be running, so it never changes. Other sites, as under a probe, get another set.
        for at in room.step_by((PAGE + TABLE_SIZE) as usize) {
            let (code, table) = (span(at, PAGE), span(at + PAGE, TABLE_SIZE));
            let placement = Placement { code: CopyAddr(at), unwind: CopyAddr(table.start) };
            let image = stubs(&sites, placement, self.objects_at()?);
            let found = self.bytes(at, image.code.len())?;
            if found[0] == 0 {
                // The code lies in one page, so a kill cannot tear it.
                self.write(table.start, &image.unwind)?;
                self.write(at, &image.code)?;
            } else if found != image.code {
                continue;
            }
            return self.add_object(&code, &table).map(|()| image.redirects);
        }
        Err(Error::Full("the stubs of dlsym"))
    }
}

fn stubs(sites: &[Site], placement: Placement, objects: u64) -> Image {
    let mut asm = Assembler::new(placement);
    let routine = asm.here();
    asm.bytes(Origin { pops: Some(0), ..Origin::inside(Addr(0)) }, &RESTORE_CALLER);
    let labels: Vec<Label> = sites.iter().map(|it| it.stub(&mut asm, routine, objects)).collect();
    let assembled = asm.finish().expect("the sites are few");
    let redirect = |(site, stub): (&Site, Label)| {
        redirect::over(&site.insn, assembled.address(assembled.index(stub)))
    };
    Image { redirects: sites.iter().zip(labels).map(redirect).collect(), ..assembled.image }
}

impl Site {
    /// Calls `routine` with all state kept, runs the instruction, and goes on behind it.
    fn stub(&self, asm: &mut Assembler, routine: Label, objects: u64) -> Label {
        let below = |stack| Origin { stack, ..Origin::inside(self.insn.at()) };
        let start = asm.here();
        asm.move_stack(below(0), -i64::from(RED_ZONE));
        asm.instruction(below(RED_ZONE), Instruction::with(Op::Pushfq));
        let saved = asm.spill(below(RED_ZONE + 8));
        let depth = i64::from(self.height) + i64::from(saved.stack);
        let return_address = MemoryOperand::with_base_displ(RSP, depth);
        asm.add(saved, Instruction::with2(Op::Lea_r64_m, RDI, return_address));
        asm.add(saved, Instruction::with2(Op::Mov_r64_imm64, RSI, objects));
        asm.call(saved, Place::Label(routine));
        let restored = asm.unspill(saved);
        asm.instruction(restored, Instruction::with(Op::Popfq));
        asm.move_stack(below(RED_ZONE), RED_ZONE.into());
        asm.copy(Origin::exact(self.insn.at()), &self.insn);
        asm.jump(Origin::exact(self.insn.next()), Place::Original(self.insn.next()));
        start
    }
}
