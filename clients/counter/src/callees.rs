//! Decides which calls may push a return address that points into the copy.

use dynopt_optimizer::Addr;
use dynopt_optimizer::code::{Code, Insn};
use dynopt_optimizer::survey::{SeenTargets, Survey};
use rustc_hash::FxHashMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Indifferent,
    /// So far: it has an indirect tail call, and only running it tells where that goes.
    Open,
    /// It can tell who called it, or it is generated code, whose runtime may.
    Sensitive,
}

pub struct Callees<'a> {
    code: &'a Code<'a>,
    pub survey: Survey<'a>,
    seen: SeenTargets,
    verdicts: FxHashMap<Addr, Verdict>,
    /// For each indirect jump, the callees whose verdict rests on its targets.
    dependents: FxHashMap<Addr, Vec<Addr>>,
}

impl<'a> Callees<'a> {
    pub fn new(code: &'a Code<'a>) -> Self {
        let (seen, verdicts, dependents) = Default::default();
        Self { code, survey: Survey::new(code), seen, verdicts, dependents }
    }

    pub fn verdict(&mut self, callee: Addr) -> Verdict {
        if let Some(&verdict) = self.verdicts.get(&callee) {
            return verdict;
        }
        let (uses, open_jumps) = self.survey.examine(callee, &self.seen);
        let verdict = match open_jumps.is_empty() {
            _ if uses || self.code.decode(callee).is_none() => Verdict::Sensitive,
            true => Verdict::Indifferent,
            false => Verdict::Open,
        };
        for jump in open_jumps {
            self.dependents.entry(jump).or_default().push(callee);
        }
        self.verdicts.insert(callee, verdict);
        verdict
    }

    pub fn verdict_at(&mut self, call: &Insn, callee: Addr) -> Verdict {
        if self.survey.is_caller_sensitive(call) {
            Verdict::Sensitive
        } else {
            self.verdict(callee)
        }
    }

    /// Records a new target of an indirect jump.
    pub fn note_jump(&mut self, jump: Addr, target: Addr) {
        self.survey.note_entered(target);
        self.seen.entry(jump).or_default().push((target, 1));
        self.visit(target);
        for callee in self.dependents.remove(&jump).into_iter().flatten() {
            self.verdicts.remove(&callee);
        }
    }

    /// Makes the survey know what the code from `start` on refers to.
    pub fn visit(&mut self, start: Addr) {
        self.survey.visit(start, &self.seen);
    }
}
