//! A static walk over whole functions, for hazards on the paths that the profile never saw.
//!
//! The walk may stray into bytes that are not code, so it only ever rules things out.

use crate::Addr;
use crate::addr_set::AddrSet;
use crate::code::{Code, Flow, Insn};
use crate::stack::{self, Heights};
use iced_x86::{Mnemonic, Register};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::ops::Range;

/// A function with more instructions than this is taken to use its return address.
const MAX_INSTRUCTIONS: usize = 200_000;

/// The targets seen for each indirect branch, hottest first.
pub type SeenTargets = FxHashMap<Addr, Vec<(Addr, u64)>>;

/// What is left to sweep of a function with an indirect jump, and the heights at that jump.
type Switch = (Range<Addr>, Heights);

pub struct Survey<'a> {
    code: &'a Code<'a>,
    verdicts: FxHashMap<Addr, bool>,
    /// Instructions whose references are noted, as are those of all that they lead to.
    surveyed: AddrSet,
    /// Addresses in the code that some instruction branches to or points at.
    entered: AddrSet,
    /// Bytes of the code that some instruction reads as data.
    read: AddrSet,
    /// A fresh walk's indirect jumps that hand the return address to a target that may vary.
    open_jumps: Vec<Addr>,
}

/// What a walk is for, which says where it may stop early.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    /// It stops at tail callees that have a verdict.
    Verdict,
    /// It stops nowhere.
    FreshVerdict,
    /// It stops at surveyed code.
    References,
}

impl<'a> Survey<'a> {
    pub fn new(code: &'a Code<'a>) -> Self {
        Self {
            code,
            verdicts: FxHashMap::default(),
            surveyed: AddrSet::default(),
            entered: AddrSet::default(),
            read: AddrSet::default(),
            open_jumps: Vec::new(),
        }
    }

    /// Whether the function at `entry`, or one that it tail-calls, can tell who called it.
    pub fn uses_return_address(&mut self, entry: Addr, seen: &SeenTargets) -> bool {
        if let Some(&verdict) = self.verdicts.get(&entry) {
            return verdict;
        }
        let verdict = self.walk(Some(entry), Vec::new(), Purpose::Verdict, seen);
        self.verdicts.insert(entry, verdict);
        verdict
    }

    /// The same afresh, with the indirect tail calls whose other targets could change the verdict.
    pub fn examine(&mut self, entry: Addr, seen: &SeenTargets) -> (bool, Vec<Addr>) {
        let verdict = self.walk(Some(entry), Vec::new(), Purpose::FreshVerdict, seen);
        self.verdicts.insert(entry, verdict);
        (verdict, std::mem::take(&mut self.open_jumps))
    }

    /// Notes the references of the code that `start` leads to.
    pub fn visit(&mut self, start: Addr, seen: &SeenTargets) {
        self.walk(Some(start), Vec::new(), Purpose::References, seen);
    }

    /// Whether an indirect branch goes through the slot of a function such as `dlsym`.
    pub fn is_caller_sensitive(&self, insn: &Insn) -> bool {
        let holds = |slot| {
            self.code
                .program
                .module_at(slot)
                .is_some_and(|m| m.caller_sensitive_slots.contains(&slot))
        };
        insn.slot().is_some_and(holds)
    }

    /// Records an address at which execution is known to begin an instruction.
    pub fn note_entered(&mut self, at: Addr) {
        self.entered.insert(at);
    }

    /// Whether nothing surveyed enters the middle of `insn` or reads its bytes.
    pub fn may_overwrite(&self, insn: &Insn) -> bool {
        (0..insn.bytes().len() as u64).all(|offset| {
            let at = insn.at() + offset;
            !self.read.contains(at) && (offset == 0 || !self.entered.contains(at))
        })
    }

    fn walk(
        &mut self,
        start: Option<Addr>,
        mut switches: Vec<Switch>,
        purpose: Purpose,
        seen: &SeenTargets,
    ) -> bool {
        let program = self.code.program;
        let heights =
            if purpose == Purpose::References { Heights::UNKNOWN } else { Heights::ENTRY };
        let mut uses = false;
        let mut visited = AddrSet::default();
        let mut work = VecDeque::from_iter(start.map(|start| (start, heights)));
        // What looks like a tail call has no say in the verdict, but may be a switch all the same.
        let mut doubtful = Vec::new();
        while let Some((at, mut after)) =
            work.pop_front().or_else(|| self.unseen_case(&mut switches, &visited))
        {
            if visited.contains(at) {
                continue;
            }
            if purpose == Purpose::Verdict
                && after == Heights::ENTRY
                && let Some(&verdict) = self.verdicts.get(&at)
            {
                uses |= verdict;
                continue;
            }
            let mut end = None;
            self.code.decode_while(at, |insn| {
                let is_known = purpose == Purpose::References && self.surveyed.contains(insn.at());
                if !visited.insert(insn.at()) || is_known {
                    return false;
                }
                self.note_references(insn);
                if stack::may_use(insn) {
                    uses |= after.exposes_return_address(insn);
                    after = after.after(insn);
                }
                end = (insn.flow() != Flow::Next).then_some(*insn);
                end.is_none() && visited.len() <= MAX_INSTRUCTIONS
            });
            if visited.len() > MAX_INSTRUCTIONS {
                return true;
            }
            let Some(insn) = end else { continue };
            let at = insn.at();
            match insn.flow() {
                // What follows a call that never returns has other heights, so other ways to it go first.
                Flow::Call(_) | Flow::IndirectCall => {
                    let function = program.module_at(at).and_then(|module| module.function_at(at));
                    if function.is_none_or(|function| function.contains(&insn.next())) {
                        work.push_back((insn.next(), after));
                    }
                }
                Flow::IndirectJump => {
                    uses |= self.is_caller_sensitive(&insn);
                    let is_frameless = after.rsp == Some(0);
                    if purpose == Purpose::FreshVerdict
                        && is_frameless
                        && self.code.bound_target(&insn).is_none()
                    {
                        self.open_jumps.push(at);
                    }
                    // A jump through one slot is no switch; the whole PLT would count as its cases.
                    let function = program.module_at(at).and_then(|module| module.function_at(at));
                    if let Some(function) = function.filter(|_| insn.slot().is_none()) {
                        let (list, heights) = match is_frameless && !self.goes_through_table(&insn)
                        {
                            true => (&mut doubtful, Heights::UNKNOWN),
                            false => (&mut switches, after),
                        };
                        if list.iter().all(|(rest, _)| rest.end != function.end) {
                            list.push((function.clone(), heights));
                        }
                    }
                    let profiled = seen.get(&at).into_iter().flatten().map(|&(target, _)| target);
                    for target in profiled.chain(self.code.bound_target(&insn)) {
                        work.push_front((target, after));
                    }
                }
                _ => insn.successors().for_each(|next| work.push_front((next, after))),
            }
        }
        self.surveyed.unite(&visited);
        if !doubtful.is_empty() {
            self.walk(None, doubtful, Purpose::References, seen);
        }
        uses
    }

    /// Whether a jump with no frame looks like a `switch` rather than a tail call: it indexes a
    /// table, or follows the three-byte `add` of a table's entry to its base.
    fn goes_through_table(&self, jump: &Insn) -> bool {
        let adds = |before: Insn| {
            before.decoded.mnemonic() == Mnemonic::Add
                && before.decoded.op0_register() == jump.decoded.op0_register()
        };
        jump.decoded.memory_index() != Register::None
            || self.code.decode(Addr(jump.at().0.wrapping_sub(3))).is_some_and(adds)
    }

    /// The next instruction that no known path reaches in a function with an indirect jump, which
    /// may therefore be one of its cases.
    fn unseen_case(&self, switches: &mut [Switch], visited: &AddrSet) -> Option<(Addr, Heights)> {
        switches.iter_mut().find_map(|(rest, heights)| {
            while !rest.is_empty() {
                let (from, mut case) = (rest.start, None);
                self.code.decode_while(from, |insn| {
                    rest.start = insn.next();
                    let is_case = !visited.contains(insn.at()) && !insn.does_nothing();
                    case = is_case.then_some((insn.at(), *heights));
                    !is_case && !rest.is_empty()
                });
                if case.is_some() {
                    return case;
                }
                rest.start = rest.start.max(from + 1);
            }
            None
        })
    }

    fn note_references(&mut self, insn: &Insn) {
        let decoded = &insn.decoded;
        if decoded.near_branch_target() != 0 {
            self.entered.insert(Addr(decoded.near_branch_target()));
        }
        let in_code = |at: &Addr| {
            self.code
                .program
                .module_at(*at)
                .is_some_and(|module| module.code.iter().any(|code| code.contains(at)))
        };
        match insn.rip_target().filter(in_code) {
            Some(at) if decoded.mnemonic() == Mnemonic::Lea => self.note_entered(at),
            Some(at) => {
                self.read.extend((0..decoded.memory_size().size() as u64).map(|offset| at + offset))
            }
            None => {}
        }
    }
}
