//! The copy as a graph, which the passes rewrite and the emitter lays out.
//!
//! The invariant: on entering a node, and again before its end, the registers, flags and stack are
//! what the original would have there, but for return addresses into the copy and for flags that a
//! guard found unused. So any edge may lead to the original code instead of to a node.

use crate::Addr;
use crate::cfg::{BlockId, Cfg};
use crate::code::{Flow, Insn};
use std::ops::Range;

/// The first nodes are the graph's blocks, under the same numbers. Passes add the rest.
pub type NodeId = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Node(NodeId),
    /// An exit.
    Original(Addr),
}

#[derive(Clone, Copy, Debug)]
pub struct Edge {
    pub to: Target,
    pub count: u64,
}

/// What stands in for the last instruction of a node's block.
#[derive(Clone, Copy, Debug)]
pub enum End {
    Goto(Edge),
    Branch {
        taken: Edge,
        fall: Edge,
    },
    Call {
        callee: Edge,
        next: Edge,
    },
    IndirectCall {
        next: Edge,
    },
    /// With `restore_flags`, the addition that computed the target is undone and done again first.
    IndirectJump {
        restore_flags: bool,
    },
    Return,
    /// Compares the target of the indirect branch with one that the profile saw.
    Guard {
        expected: Addr,
        hit: Edge,
        miss: Edge,
    },
    /// An inlined call: pushes the original return address.
    Enter(Edge),
    /// An inlined return: drops that address.
    Leave(Edge),
}

impl End {
    /// The edges that stay in this frame or are tail calls.
    pub fn edges_mut(&mut self) -> impl Iterator<Item = &mut Edge> {
        let (first, second) = match self {
            End::Goto(next) | End::Enter(next) | End::Leave(next) => (Some(next), None),
            End::Call { next, .. } | End::IndirectCall { next } => (Some(next), None),
            End::Branch { taken: a, fall: b } | End::Guard { hit: a, miss: b, .. } => {
                (Some(a), Some(b))
            }
            End::IndirectJump { .. } | End::Return => (None, None),
        };
        first.into_iter().chain(second)
    }

    pub fn edges(mut self) -> impl Iterator<Item = Edge> {
        let mut edges = self.edges_mut().map(|edge| *edge);
        [edges.next(), edges.next()].into_iter().flatten()
    }

    pub fn callee(self) -> Option<Edge> {
        if let End::Call { callee, .. } = self { Some(callee) } else { None }
    }

    /// Changes every edge, the one to a callee included.
    pub fn update(&mut self, mut change: impl FnMut(&mut Edge)) {
        self.edges_mut().for_each(&mut change);
        if let End::Call { callee, .. } = self {
            change(callee);
        }
    }
}

#[derive(Clone, Debug)]
pub struct Node {
    /// The block that this is a copy or a part of.
    pub block: BlockId,
    /// The original address whose state the node starts in.
    pub origin: Addr,
    /// Into [`Cfg::insns`]; none of them transfers control.
    pub body: Range<usize>,
    pub end: End,
    pub count: u64,
    /// The function that it is laid out with: for inlined code, the outermost caller.
    pub function: usize,
    /// Whether a guard has changed the flags since the original's state.
    pub guarded: bool,
}

pub struct Traces<'a> {
    pub cfg: &'a Cfg<'a>,
    pub nodes: Vec<Node>,
    /// For each function, whether the user's options let it be copied.
    pub selected: &'a [bool],
    /// For each block, whether edges may lead to its node.
    pub available: Vec<bool>,
    /// Whether a RIP-relative operand in the copy reaches an address.
    pub reaches: &'a dyn Fn(Addr) -> bool,
}

impl<'a> Traces<'a> {
    /// One node for each block, linked among the blocks of the modules in `home`.
    pub fn build(
        cfg: &'a Cfg<'a>,
        selected: &'a [bool],
        home: &[usize],
        reaches: &'a dyn Fn(Addr) -> bool,
    ) -> Self {
        let mut traces = Self { cfg, nodes: Vec::new(), selected, available: Vec::new(), reaches };
        traces.available = (0..cfg.blocks.len())
            .map(|block| home.contains(&cfg.blocks[block].module) && traces.can_copy(block))
            .collect();
        traces.nodes = (0..cfg.blocks.len()).map(|block| node_for(cfg, block)).collect();
        traces.link();
        traces
    }

    /// Whether every instruction of `block` can run from this copy.
    pub fn can_copy(&self, block: BlockId) -> bool {
        let portable = |insn: &Insn| {
            insn.rip_target().is_none_or(self.reaches) || crate::emit::works_from_afar(insn)
        };
        let info = &self.cfg.blocks[block];
        info.skip.is_none()
            && self.selected[info.function]
            && self.cfg.insns_of(block).iter().all(portable)
    }

    /// Whether code from `block` may assume that the code at `to` stays loaded.
    pub fn may_rely_on(&self, block: BlockId, to: Addr) -> bool {
        let program = self.cfg.code.program;
        program.module_index(to).is_some_and(|to| {
            to == self.cfg.blocks[block].module || !program.modules[to].unloadable
        })
    }

    /// The best way from `block` to the original address `to`.
    pub fn resolve(&self, block: BlockId, to: Addr) -> Target {
        match self.cfg.block_at(to) {
            Some(node) if self.available[node] && self.may_rely_on(block, to) => Target::Node(node),
            _ => Target::Original(to),
        }
    }

    /// Turns every exit that leads to an available block into an edge to its node.
    pub fn link(&mut self) {
        for node in 0..self.nodes.len() {
            let Node { block, mut end, .. } = self.nodes[node];
            end.update(|edge| {
                if let Target::Original(to) = edge.to {
                    edge.to = self.resolve(block, to);
                }
            });
            self.nodes[node].end = end;
        }
    }

    pub fn add(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    /// The nodes that can be part of this copy.
    pub fn available_nodes(&self) -> Vec<NodeId> {
        (0..self.nodes.len()).filter(|&node| self.available[self.nodes[node].block]).collect()
    }

    /// The original instruction that the end of `node` stands for.
    pub fn site(&self, node: NodeId) -> &'a Insn {
        self.cfg.last(self.nodes[node].block)
    }

    /// The instructions of `node` that are emitted.
    pub fn body(&self, node: NodeId) -> impl Iterator<Item = &'a Insn> + use<'a> {
        self.cfg.insns[self.nodes[node].body.clone()].iter().filter(|insn| !insn.does_nothing())
    }

    pub fn origin(&self, target: Target) -> Addr {
        match target {
            Target::Node(node) => self.nodes[node].origin,
            Target::Original(at) => at,
        }
    }

    /// Roughly how many bytes `node` takes, if it falls through to its likeliest successor.
    pub fn size(&self, node: NodeId) -> u32 {
        let end = match self.nodes[node].end {
            End::Goto(_) => 0,
            End::Branch { .. } => 4,
            End::Call { .. } | End::Leave(_) => 5,
            End::Enter(_) => 6,
            End::Guard { .. } => 18,
            End::IndirectCall { .. } | End::IndirectJump { .. } | End::Return => {
                self.site(node).bytes().len()
            }
        };
        (self.body(node).map(|insn| insn.bytes().len()).sum::<usize>() + end) as u32
    }

    /// The nodes that `roots` lead to, in order of number.
    pub fn reachable(&self, roots: impl Iterator<Item = NodeId>) -> Vec<NodeId> {
        let mut reached = vec![false; self.nodes.len()];
        let mut work: Vec<NodeId> = roots.collect();
        while let Some(node) = work.pop() {
            if !std::mem::replace(&mut reached[node], true) {
                let end = self.nodes[node].end;
                work.extend(end.edges().chain(end.callee()).filter_map(Edge::node));
            }
        }
        (0..self.nodes.len()).filter(|&node| reached[node]).collect()
    }
}

impl Edge {
    pub fn node(self) -> Option<NodeId> {
        if let Target::Node(node) = self.to { Some(node) } else { None }
    }
}

fn node_for(cfg: &Cfg, block: BlockId) -> Node {
    let (info, last) = (&cfg.blocks[block], cfg.last(block));
    let edge = |to, count| Edge { to: Target::Original(to), count };
    let next = edge(last.next(), info.count);
    let end = match last.flow() {
        Flow::Next | Flow::Stay => End::Goto(next),
        Flow::Jump(to) => End::Goto(edge(to, info.count)),
        Flow::Branch(to) => End::Branch {
            taken: edge(to, info.taken),
            fall: edge(last.next(), info.count - info.taken),
        },
        Flow::Call(to) => End::Call { callee: edge(to, info.count), next },
        Flow::IndirectCall => End::IndirectCall { next },
        Flow::IndirectJump => End::IndirectJump { restore_flags: false },
        Flow::Return => End::Return,
    };
    let body = info.insns.start..info.insns.end - usize::from(last.flow() != Flow::Next);
    Node {
        block,
        origin: info.start,
        body,
        end,
        count: info.count,
        function: info.function,
        guarded: false,
    }
}
