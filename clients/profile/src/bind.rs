//! From a saved profile to one in a process's addresses.
//!
//! The optimizer takes a profile's addresses for instruction starts, and overwrites some of them.
//! So a matching key is not enough: every block must still hold the bytes that were profiled.

use crate::Saved;
use crate::capture::{holds, key_of};
use crate::format::{Key, Part};
use anyhow::{Context, Result, bail};
use dynopt_optimizer::code::Code;
use dynopt_optimizer::{Addr, BlockCount, EdgeCount, Module, Profile, Program};

#[derive(Clone, Debug)]
pub struct Bound {
    pub profile: Profile,
    pub dropped: Vec<Dropped>,
}

/// A library whose part of the profile was not used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dropped {
    pub module: String,
    pub why: String,
}

impl Saved {
    /// Fails if the executable is not the one that was profiled.
    pub fn bind(&self, program: &Program) -> Result<Bound> {
        let (parts, code) = (self.parts(), Code::new(*program));
        let hashed = parts.iter().any(|part| matches!(part.key, Key::Code { .. }));
        let key = |module: &Module| {
            (hashed || module.is_main || !module.build_id.is_empty())
                .then(|| key_of(module, program))?
        };
        let loaded: Vec<_> =
            program.modules.iter().filter_map(|module| Some((module, key(module)?))).collect();

        let (main, key) =
            loaded.iter().find(|(module, _)| module.is_main).context("found no executable")?;
        let (name, profiled) = (&self.name, &parts[0]);
        if *key != profiled.key && main.name() == profiled.name() {
            bail!(
                "{name} is stale: it is of {} with {}, and this one has {key}",
                main.name(),
                profiled.key
            );
        } else if *key != profiled.key {
            bail!("{name} is of another program: {}, not {}", profiled.path, main.path);
        } else if let Some(why) = difference(profiled, main, &code) {
            bail!("{name} is stale: in {}, {why}", main.name());
        }

        let mut biases = vec![Some(main.bias)];
        let mut dropped = Vec::new();
        for part in &parts[1..] {
            let module = loaded.iter().find(|(_, key)| *key == part.key).map(|(module, _)| *module);
            let why = match module {
                Some(module) => difference(part, module, &code),
                None if program.modules.iter().all(|it| it.name() != part.name()) => {
                    Some("it is not loaded".into())
                }
                None => Some(format!("it has changed since it was profiled with {}", part.key)),
            };
            biases.push(module.filter(|_| why.is_none()).map(|module| module.bias));
            let why = why.filter(|_| !part.blocks.is_empty());
            dropped.extend(
                why.map(|why| Dropped {
                    module: part.name().into(),
                    why: format!("{name}: {why}"),
                }),
            );
        }
        // A merged profile may hold several builds of a library, and one is all that it takes.
        let used = |name: &str| {
            parts.iter().zip(&biases).any(|(part, bias)| bias.is_some() && part.name() == name)
        };
        dropped.retain(|it| !used(&it.module));
        Ok(Bound { profile: relocate(parts, &biases), dropped })
    }
}

fn difference(part: &Part, module: &Module, code: &Code) -> Option<String> {
    let same = |&(start, size): &(u64, u32)| {
        let (at, mut bytes) = (Addr(start) + module.bias, vec![0; size as usize]);
        holds(module, at, size)
            && code.read(at, &mut bytes)
            && part.text.bytes(start, size) == Some(bytes)
    };
    let (start, _) = part.blocks.keys().find(|block| !same(block))?;
    Some(format!("the code at {start:#x} is not what was profiled"))
}

/// The counts of the parts that have a bias.
pub fn relocate(parts: &[Part], biases: &[Option<u64>]) -> Profile {
    let mut profile = Profile::default();
    for (part, bias) in parts.iter().zip(biases).filter_map(|(part, bias)| Some((part, (*bias)?))) {
        for (&(start, size), &count) in &part.blocks {
            profile.blocks.push(BlockCount { start: Addr(start) + bias, size, count });
        }
        for (&(from, to), &count) in &part.edges {
            let to = biases[to.part].map(|bias| Addr(to.at) + bias);
            profile.edges.extend(to.map(|to| EdgeCount { from: Addr(from) + bias, to, count }));
        }
    }
    profile
}
