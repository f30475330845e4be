//! Which ELF objects a process has loaded, and which of them can go away.
//!
//! Objects are found from the mappings and matched with the dynamic loader's list. Neither
//! `/proc/PID/exe` nor the auxiliary vector is used: after a launch they name DynamoRIO.

use crate::elf::{Elf, HEADER_SIZE, Source};
use crate::error::{Error, Result};
use crate::ledger::SCRATCH;
use crate::maps::{Map, map_at};
use crate::symbols::{Kind, Symbols};
use crate::{Target, printable, trace::poll};
use nix::fcntl::OFlag;
use object::elf;
use rustc_hash::FxHashSet;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::sync::Arc;
use std::time::Duration;

const MAX_OBJECTS: usize = 4096;

#[derive(Clone, Debug)]
pub(crate) struct Object {
    pub elf: Elf,
    /// `None` if its dynamic tables are damaged.
    pub symbols: Option<Arc<Symbols>>,
    pub path: String,
    inode: u64,
    /// The address of its `struct link_map`, if the dynamic loader knows it.
    pub link: Option<u64>,
    pub is_main: bool,
    pub is_loader: bool,
    /// Whether it is in a namespace that `dlmopen` or an auditor made.
    pub is_apart: bool,
    pub unloadable: bool,
}

impl Object {
    pub fn name(&self) -> &str {
        file_name(&self.path)
    }

    pub fn defined(&self, kind: Kind) -> impl Iterator<Item = &crate::symbols::Definition> {
        self.symbols.iter().flat_map(move |symbols| symbols.defined(kind))
    }

    pub fn slots(&self) -> impl Iterator<Item = &crate::symbols::Slot> {
        self.symbols.iter().flat_map(|symbols| &symbols.slots)
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

pub(crate) struct Layout {
    pub maps: Vec<Map>,
    /// Sorted by address.
    pub objects: Vec<Object>,
}

impl Layout {
    pub fn linked(&self) -> impl Iterator<Item = &Object> {
        self.objects.iter().filter(|object| object.link.is_some())
    }

    pub fn permanent(&self) -> impl Iterator<Item = &Object> {
        self.linked().filter(|object| !object.unloadable)
    }

    pub fn object_at(&self, at: u64) -> Option<&Object> {
        let index = self.objects.partition_point(|object| object.elf.extent.end <= at);
        self.objects.get(index).filter(|object| object.elf.extent.contains(&at))
    }
}

impl Source for Target {
    fn bytes(&self, at: u64, size: usize) -> Option<Vec<u8>> {
        Target::bytes(self, at, size).ok()
    }
}

/// Reads an object's constant parts from its file where that is still there, since reading memory
/// would make megabytes of tables resident in the target.
pub(crate) struct Reader<'a> {
    target: &'a Target,
    elf: &'a Elf,
    file: Option<File>,
}

impl Source for Reader<'_> {
    fn bytes(&self, at: u64, size: usize) -> Option<Vec<u8>> {
        let from_file = || {
            let segment = self.elf.segment_at(at).filter(|segment| !segment.writable)?;
            let offset = segment.offset.checked_add(at - segment.span.start)?;
            let (file, mut bytes) = (self.file.as_ref()?, vec![0; size]);
            file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
        };
        from_file().or_else(|| Source::bytes(self.target, at, size))
    }
}

/// An entry of the loader's list.
struct Link {
    at: u64,
    dynamic: u64,
}

impl Target {
    pub(crate) fn reader<'a>(&'a self, object: &'a Object) -> Reader<'a> {
        Reader { target: self, elf: &object.elf, file: self.mapped_file(object) }
    }

    /// The target controls the path, so nothing is opened for reading before it is known to be a
    /// plain file with the mapped inode's number, and nothing is used unless it starts alike.
    fn mapped_file(&self, object: &Object) -> Option<File> {
        let path = format!("root/{}", object.path.strip_prefix('/')?);
        let found = self.open_file(&path, OFlag::O_PATH).ok()?;
        found.metadata().ok().filter(|file| file.is_file() && file.ino() == object.inode)?;
        // Its owner could hold a lease on it.
        let mut options = File::options();
        let options = options.read(true).custom_flags(libc::O_NONBLOCK);
        let file = options.open(format!("/proc/self/fd/{}", found.as_raw_fd())).ok()?;
        let mut header = [0; HEADER_SIZE];
        file.read_exact_at(&mut header, 0).ok()?;
        (header[..] == object.elf.header).then_some(file)
    }

    /// The layout that the optimizer was given, or else the present one.
    pub(crate) fn known_layout(&self) -> Result<Arc<Layout>> {
        if let Some(layout) = &self.cache().layout {
            return Ok(layout.clone());
        }
        let layout = Arc::new(self.layout()?);
        Ok(self.cache().layout.insert(layout).clone())
    }

    /// Reads while the process runs, and again if it was loading a library just then.
    pub(crate) fn layout(&self) -> Result<Layout> {
        let settled = poll(Duration::from_secs(2), || match self.read_layout() {
            Err(Error::LinkMap | Error::Memory(_)) => None,
            outcome => Some(outcome),
        });
        settled.unwrap_or(Err(Error::LinkMap))
    }

    fn read_layout(&self) -> Result<Layout> {
        let maps = self.maps()?;
        let mut layout = Layout { objects: self.objects(&maps), maps };
        if !self.is_alive() {
            return Err(Error::Exited);
        }
        let objects = &mut layout.objects;
        let from_tag = objects.iter().find_map(|o| o.elf.tag(elf::DT_DEBUG).filter(|&at| at != 0));
        let exported =
            || Some(objects.iter().find_map(|o| o.defined(Kind::LinkMap).next())?.address);
        let Some(debug) = from_tag.or_else(exported) else { return Ok(layout) };
        let [version, first, _, _, loader] = self.words(debug)?;
        let apart = if version as u32 >= 2 { self.other_namespaces(debug)? } else { Vec::new() };

        // A library that came or went since the mappings were read is in only one of the lists.
        // Such a one is left out: it is never optimized, and it binds to the wrapped lookups.
        let mut order = Vec::new();
        for link in self.links(first)? {
            match objects.iter().position(|object| object.elf.dynamic.start == link.dynamic) {
                Some(index) => {
                    objects[index].link = Some(link.at);
                    objects[index].is_loader = loader != 0 && objects[index].elf.bias == loader;
                    objects[index].is_main = order.is_empty();
                    order.push(index);
                }
                None if order.is_empty() => return Err(Error::LinkMap),
                None => {}
            }
        }
        for &index in order.iter().skip(start_up_count(objects, &order)) {
            let object = &mut objects[index];
            let stays = object.elf.has_flag(elf::DT_FLAGS_1, elf::DF_1_NODELETE.0);
            object.unloadable = !(stays || object.is_loader || object.elf.is_vdso);
        }
        for link in apart {
            let is_it = |o: &&mut Object| o.link.is_none() && o.elf.dynamic.start == link.dynamic;
            if let Some(object) = objects.iter_mut().find(is_it) {
                (object.link, object.is_apart, object.unloadable) = (Some(link.at), true, true);
            }
        }
        Ok(layout)
    }

    /// The lists that follow the first `r_debug`, but for the one that dynopt gives debuggers.
    fn other_namespaces(&self, mut debug: u64) -> Result<Vec<Link>> {
        const MAX_NAMESPACES: usize = 17;
        let mut links = Vec::new();
        for _ in 0..MAX_NAMESPACES {
            [debug] = self.words(debug.wrapping_add(40))?;
            if debug == 0 {
                return Ok(links);
            }
            let is_ours =
                self.ledger()?.is_some_and(|at| SCRATCH.contains(&debug.wrapping_sub(at)));
            let [_version, first] = self.words(debug)?;
            if !is_ours && first != 0 {
                links.append(&mut self.links(first)?);
            }
        }
        Err(Error::LinkMap)
    }

    fn links(&self, mut at: u64) -> Result<Vec<Link>> {
        let mut links: Vec<Link> = Vec::new();
        while at != 0 {
            let [_bias, _name, dynamic, next, previous] = self.words(at)?;
            if links.len() == MAX_OBJECTS || previous != links.last().map_or(0, |link| link.at) {
                return Err(Error::LinkMap);
            }
            links.push(Link { at, dynamic });
            at = next;
        }
        if links.is_empty() { Err(Error::LinkMap) } else { Ok(links) }
    }

    fn objects(&self, maps: &[Map]) -> Vec<Object> {
        // Data files and devices are never read. A program that has moved its code to anonymous
        // huge pages still maps later parts of its file.
        let programs: FxHashSet<u64> = maps
            .iter()
            .filter(|map| map.inode != 0 && map.private && (map.executable || map.offset != 0))
            .map(|map| map.inode)
            .collect();
        let known = self.cache().layout.clone();
        let mut objects: Vec<Object> = Vec::new();
        for map in maps {
            let is_vdso = map.path == "[vdso]";
            let is_start = map.offset == 0 && map.readable && programs.contains(&map.inode);
            let is_new = objects.last().is_none_or(|last| last.elf.extent.end <= map.span.start);
            if !(is_vdso || is_start) || !is_new || objects.len() == MAX_OBJECTS {
                continue;
            }
            let Some(mut elf) = Elf::parse(self, map.span.start) else { continue };
            elf.is_vdso = is_vdso;
            let mut code = elf.segments.iter().filter(|s| s.executable && !s.span.is_empty());
            if !code.all(|s| map_at(maps, s.span.end - 1).is_some_and(|map| map.executable)) {
                continue;
            }
            let mut object = Object {
                elf,
                symbols: None,
                path: printable(map.path.trim_end_matches(" (deleted)").as_bytes()),
                inode: map.inode,
                link: None,
                is_main: false,
                is_loader: false,
                is_apart: false,
                unloadable: false,
            };
            let same =
                known.as_ref().and_then(|known| known.object_at(map.span.start)).filter(|o| {
                    (o.inode, o.elf.bias, &o.elf.header)
                        == (map.inode, object.elf.bias, &object.elf.header)
                });
            object.symbols = same
                .and_then(|same| same.symbols.clone())
                .or_else(|| Symbols::parse(&object.elf, &self.reader(&object)).map(Arc::new));
            objects.push(object);
        }
        objects
    }
}

/// How many objects were loaded at start-up. The loader lists them first, preloads before
/// dependencies, so they are the shortest prefix of `order` that holds all that it needs.
fn start_up_count(objects: &[Object], order: &[usize]) -> usize {
    let provides = |index: usize, name: &str| {
        let soname = objects[index].symbols.as_ref().and_then(|symbols| symbols.soname.as_deref());
        soname == Some(name) || objects[index].name() == file_name(name)
    };
    let (mut count, mut next) = (1, 0);
    while let Some(&index) = order.get(next).filter(|_| next < count) {
        for name in objects[index].symbols.iter().flat_map(|symbols| &symbols.needed) {
            count = count.max(order.iter().position(|&i| provides(i, name)).map_or(0, |at| at + 1));
        }
        next += 1;
    }
    count
}
