//! The pipeline from a profile to images, and its account of what it did.

use crate::cfg::{Cfg, Skip};
use crate::code::Code;
use crate::layout::{POLICIES, Policy};
use crate::passes::PASSES;
use crate::trace::Traces;
use crate::{Addr, Image, Placement, Profile, Program, emit, order, redirect};
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// A program that spends more of its instructions than this in generated code is a JIT runtime.
const MAX_GENERATED_SHARE: f64 = 0.25;

#[derive(Clone)]
pub struct Settings {
    pub policy: &'static dyn Policy,
    pub seed: u64,
    /// Names from [`crate::passes::names`].
    pub disabled: Vec<String>,
    /// Copy only this many functions, the hottest.
    pub limit: Option<usize>,
    /// Copy only the functions that hold these addresses.
    pub only: Option<Vec<Addr>>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { policy: POLICIES[0].1, seed: 0, disabled: Vec::new(), limit: None, only: None }
    }
}

/// Modules that lie near each other, and the place near them where their copy goes.
#[derive(Clone, Debug)]
pub struct Zone {
    /// Indices into [`Program::modules`].
    pub modules: Vec<usize>,
    pub placement: Placement,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LeftAlone {
    pub what: String,
    pub why: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub functions: usize,
    pub blocks: usize,
    /// The size of the emitted instructions.
    pub hot_bytes: usize,
    /// The share of the profile's executed instructions that have a copy.
    pub coverage: f64,
    pub redirects: usize,
    /// How many times each pass fired.
    pub passes: BTreeMap<String, usize>,
    pub left_alone: Vec<LeftAlone>,
}

#[derive(Clone, Debug)]
pub struct Optimized {
    /// One for each zone that has code worth copying.
    pub images: Vec<Image>,
    pub summary: Summary,
    /// The start of every executed function, in the order that [`Settings::limit`] counts them.
    pub ranking: Vec<Addr>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("the profile holds no executed code")]
    EmptyProfile,
    #[error("it runs mostly generated code ({0:.0}% of its instructions), as a JIT runtime does")]
    GeneratedCode(f64),
    #[error("its hot code passes the limit of {} MiB", emit::MAX_CODE_SIZE >> 20)]
    TooLarge,
}

/// Profile, traces, passes, layout, emit.
pub fn optimize(
    program: Program,
    profile: &Profile,
    zones: &[Zone],
    settings: &Settings,
) -> Result<Optimized, Error> {
    let code = Code::new(program);
    let cfg = Cfg::build(&code, profile, settings.only.is_some());
    if cfg.executed == 0 {
        return Err(Error::EmptyProfile);
    }
    let generated =
        cfg.skipped.get(&Skip::Generated).map_or(0.0, |&count| count as f64 / cfg.executed as f64);
    if generated > MAX_GENERATED_SHARE {
        return Err(Error::GeneratedCode(100.0 * generated));
    }
    let ranking = ranking(&cfg);
    let selected = select(&cfg, &ranking, settings);

    let mut summary = Summary { left_alone: left_alone(&cfg), ..Summary::default() };
    let mut images = Vec::new();
    let mut copied = BTreeSet::new();
    for zone in zones {
        let reaches = |at| emit::reaches(zone.placement, at);
        let mut traces = Traces::build(&cfg, &selected, &zone.modules, &reaches);
        let sites = redirect::choose(&cfg, &traces.available);
        if sites.is_empty() {
            continue;
        }
        for (name, pass) in
            PASSES.iter().filter(|(name, _)| !settings.disabled.iter().any(|off| off == name))
        {
            *summary.passes.entry(name.to_string()).or_default() += pass(&mut traces);
        }
        let nodes = traces.reachable(sites.iter().map(|&(block, _)| block));
        let order = order::order(&traces, &nodes, settings.policy, settings.seed);
        images.push(emit::emit(&traces, &order, &sites, zone.placement).ok_or(Error::TooLarge)?);
        copied.extend(nodes.iter().map(|&node| traces.nodes[node].block));
    }

    summary.blocks = copied.len();
    summary.functions =
        copied.iter().map(|&block| cfg.blocks[block].function).collect::<BTreeSet<_>>().len();
    summary.coverage = (copied.iter().map(|&block| cfg.weight(block) as f64).sum::<f64>()
        / cfg.executed as f64)
        .min(1.0);
    summary.hot_bytes = images.iter().map(|image| image.text_size).sum();
    summary.redirects = images.iter().map(|image| image.redirects.len()).sum();
    Ok(Optimized { images, summary, ranking })
}

fn ranking(cfg: &Cfg) -> Vec<Addr> {
    let mut weights: BTreeMap<Addr, u64> = BTreeMap::new();
    for function in &cfg.functions {
        let weight = weights.entry(function.start).or_default();
        *weight = weight.saturating_add(function.weight);
    }
    let mut ranking: Vec<Addr> = weights.keys().copied().collect();
    // Ties fall the same way wherever the modules were loaded.
    let place = |at: Addr| {
        cfg.code.program.module_at(at).map(|module| (module.name(), at - module.extent.start))
    };
    ranking.sort_by_cached_key(|&start| (Reverse(weights[&start]), place(start)));
    ranking
}

/// For each function of `cfg`, whether the settings let it be copied.
fn select(cfg: &Cfg, ranking: &[Addr], settings: &Settings) -> Vec<bool> {
    let start_of = |at: Addr| {
        cfg.code
            .program
            .module_at(at)
            .and_then(|module| module.function_at(at))
            .map_or(at, |range| range.start)
    };
    let listed = |start: &&Addr| {
        settings.only.as_ref().is_none_or(|only| only.iter().any(|&at| start_of(at) == **start))
    };
    let chosen: BTreeSet<&Addr> =
        ranking.iter().take(settings.limit.unwrap_or(usize::MAX)).filter(listed).collect();
    cfg.functions.iter().map(|function| chosen.contains(&function.start)).collect()
}

fn left_alone(cfg: &Cfg) -> Vec<LeftAlone> {
    let describe = |(&skip, &instructions): (&Skip, &u64)| {
        let (what, why) = match skip {
            Skip::Module(index) => {
                let module = &cfg.code.program.modules[index];
                (module.name(), module.left_alone.as_deref().unwrap_or_default())
            }
            Skip::Generated => ("generated code", "it belongs to no module and may change"),
            Skip::NoUnwindEntry => {
                ("code with no unwind entry", "it may be part of a runtime that generates code")
            }
            Skip::Pinned => {
                ("pinned code, such as restartable sequences", "it is known by its address")
            }
            Skip::OwnAddress => {
                ("system calls, traps and rare branches", "they must run at their own address")
            }
            Skip::ReturnAddress => {
                ("calls to functions that use their return address", "it must be the original one")
            }
            Skip::NeverReturned => ("calls that were not seen to return", "data may follow them"),
            Skip::Rare => ("the rarest code of a large program", "a copy would not repay its cost"),
        };
        let percent = 100.0 * instructions as f64 / cfg.executed as f64;
        LeftAlone { what: format!("{what} ({percent:.2}% of instructions)"), why: why.to_owned() }
    };
    cfg.skipped.iter().map(describe).collect()
}
