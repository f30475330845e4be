//! A set of addresses that lie close together, as those of instructions do.

use crate::Addr;
use rustc_hash::FxHashMap;

/// One word of bits for each 64 bytes, which keeps a whole server's instructions in the cache.
#[derive(Default)]
pub struct AddrSet {
    lines: FxHashMap<u64, u64>,
    len: usize,
}

fn split(at: Addr) -> (u64, u64) {
    (at.0 / 64, 1 << (at.0 % 64))
}

impl AddrSet {
    /// Whether `at` is new.
    pub fn insert(&mut self, at: Addr) -> bool {
        let (line, bit) = split(at);
        let bits = self.lines.entry(line).or_default();
        let is_new = *bits & bit == 0;
        *bits |= bit;
        self.len += usize::from(is_new);
        is_new
    }

    pub fn unite(&mut self, other: &Self) {
        for (&line, &more) in &other.lines {
            let bits = self.lines.entry(line).or_default();
            self.len += (more & !*bits).count_ones() as usize;
            *bits |= more;
        }
    }

    pub fn contains(&self, at: Addr) -> bool {
        let (line, bit) = split(at);
        self.lines.get(&line).is_some_and(|bits| bits & bit != 0)
    }

    pub fn len(&self) -> usize {
        self.len
    }
}

impl Extend<Addr> for AddrSet {
    fn extend<T: IntoIterator<Item = Addr>>(&mut self, addresses: T) {
        for at in addresses {
            self.insert(at);
        }
    }
}

impl FromIterator<Addr> for AddrSet {
    fn from_iter<T: IntoIterator<Item = Addr>>(addresses: T) -> Self {
        let mut set = Self::default();
        set.extend(addresses);
        set
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    #[test]
    fn holds_what_a_plain_set_holds() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut set, mut plain) = (AddrSet::default(), BTreeSet::new());
        // Both ends of the address space.
        let mut near_zero = || Addr(random.i64(-2000..2000) as u64);
        for _ in 0..3000 {
            let (added, asked) = (near_zero(), near_zero());
            assert_eq!(set.insert(added), plain.insert(added));
            assert_eq!(set.contains(asked), plain.contains(&asked));
            assert_eq!(set.len(), plain.len());
        }
        let more: Vec<Addr> = (0..1000).map(|_| near_zero()).collect();
        set.unite(&more.iter().copied().collect());
        plain.extend(more);
        assert!(set.len() == plain.len() && plain.iter().all(|&at| set.contains(at)));
    }
}
