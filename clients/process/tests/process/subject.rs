//! Builds and drives `programs/subject.cc`, and makes images for it.

use dynopt_optimizer::image::{Mapping, Patch, Redirect, jump_bytes};
use dynopt_optimizer::{Addr, CopyAddr, Image, Memory, Placement};
use dynopt_process::{ImageId, Target};
use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::os::{fd::OwnedFd, unix::fs::FileExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{fs, thread};

pub const SITES: i64 = 10_000;
pub const MARK: i64 = 1 << 20;
const STRIDE: u64 = 256;
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Compiles once in each run of the tests.
fn build(name: &str, inputs: &[PathBuf], flags: &[&str]) -> PathBuf {
    static BUILT: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let output = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("process-{name}"));
    if let mut built = BUILT.lock().unwrap()
        && built.insert(name.into())
    {
        let mut compiler = Command::new("g++");
        compiler.args(["-std=gnu++23", "-O1", "-w", "-pthread", "-Wl,--build-id,--no-warnings"]);
        compiler.arg("-o").arg(&output);
        assert!(compiler.args(inputs).args(flags).status().unwrap().success());
    }
    output
}

fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs").join(name)
}

pub fn program(name: &str, flags: &[&str]) -> PathBuf {
    let object = build("subject.o", &[source("subject.cc")], &["-c", "-fPIE"]);
    build(name, &[object, source("subject.s")], flags)
}

pub fn plugin(name: &str, flags: &[&str]) -> String {
    let flags = [flags, &["-shared", "-fPIC", "-Wl,--as-needed"]].concat();
    build(name, &[source("plugin.cc")], &flags).to_str().unwrap().into()
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "never true: {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

/// A child that answers lines, and is killed when dropped.
pub struct Subject {
    pub child: Child,
    socket: BufReader<UnixStream>,
}

impl Subject {
    pub fn start() -> Self {
        Self::run(&mut Command::new(program("subject", &[])))
    }

    pub fn spawn(command: &mut Command) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(PATIENCE)).unwrap();
        command.stdin(OwnedFd::from(theirs.try_clone().unwrap())).stdout(OwnedFd::from(theirs));
        let child = command.spawn().unwrap();
        // The command would keep their end open, and hide the child's death.
        command.stdin(std::process::Stdio::null()).stdout(std::process::Stdio::null());
        Self { child, socket: BufReader::new(ours) }
    }

    pub fn run(command: &mut Command) -> Self {
        let mut subject = Self::spawn(command);
        subject.answer();
        subject
    }

    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    pub fn target(&self) -> Target {
        Target::open(self.pid()).unwrap()
    }

    /// The next line that is a number.
    pub fn answer(&mut self) -> i64 {
        let mut lines = (&mut self.socket).lines();
        lines.find_map(|line| line.unwrap().parse().ok()).expect("the child died")
    }

    pub fn tell(&mut self, command: &str) {
        self.socket.get_mut().write_all(format!("{command}\n").as_bytes()).unwrap();
    }

    pub fn ask(&mut self, command: &str) -> i64 {
        self.tell(command);
        self.answer()
    }

    pub fn address(&mut self, command: &str) -> Addr {
        Addr(self.ask(command) as u64)
    }

    pub fn proc(&self, file: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{file}", self.pid())).unwrap()
    }

    /// The bytes of all the code that was not added.
    pub fn code(&self) -> Vec<u8> {
        let memory = fs::File::open(format!("/proc/{}/mem", self.pid())).unwrap();
        let mut code = Vec::new();
        for line in self.proc("maps").lines().filter(|l| l.contains("r-xp") && !l.ends_with(' ')) {
            let mut bounds = line.split(['-', ' ']).map(|n| u64::from_str_radix(n, 16).unwrap());
            let (start, end) = (bounds.next().unwrap(), bounds.next().unwrap());
            let mut bytes = vec![0; (end - start) as usize];
            memory.read_exact_at(&mut bytes, start).unwrap();
            code.append(&mut bytes);
        }
        code
    }

    /// Redirects all the sites, and sees that the copy runs.
    pub fn optimize(&mut self, target: &Target) -> ImageId {
        target.check().unwrap();
        let id = target.load(&sites_image(target, self.address("sites"))).unwrap();
        assert_eq!(target.activate(&[id]).unwrap().written as i64, SITES);
        assert_eq!(self.ask("marked"), SITES);
        id
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn place(target: &Target, at: Addr) -> Placement {
    target.reserve(at..at + SITES as u64 * STRIDE).unwrap()
}

pub fn redirect(target: &Target, at: Addr, to: CopyAddr) -> Redirect {
    let mut replaced = [0; 5];
    assert!(target.read(at, &mut replaced));
    Patch { at, to, replaced }
}

/// `mov eax, value`, then a jump to the instruction after the one at `origin`.
pub fn marking(at: CopyAddr, origin: Addr, value: i64) -> Vec<u8> {
    let back = jump_bytes(at.0 + 5, origin.0 + 5).unwrap();
    [&[0xb8][..], &(value as u32).to_le_bytes(), &back].concat()
}

/// Marks the results of `count` sites.
pub fn marking_image(target: &Target, sites: Addr, count: i64) -> Image {
    let mut image = Image { placement: place(target, sites), ..Image::default() };
    for index in 0..count {
        let (at, origin) =
            (image.placement.code + image.code.len() as u64, sites + index as u64 * STRIDE);
        image.code.append(&mut marking(at, origin, index + MARK));
        image.map.push(Mapping { at, origin, exact: true });
        image.map.push(Mapping { at: at + 5, origin: origin + 5, exact: true });
        image.redirects.push(redirect(target, origin, at));
    }
    Image { text_size: image.code.len(), ..image }
}

pub fn sites_image(target: &Target, sites: Addr) -> Image {
    marking_image(target, sites, SITES)
}

/// A copy of `relay`, with an unwind table that is right at its call, and a drain after that.
pub fn relay_image(target: &Target, relay: Addr) -> Image {
    let placement = place(target, relay);
    let mut code = vec![0; 17];
    assert!(target.read(relay, &mut code));
    let to_code = placement.code.0.wrapping_sub(placement.unwind.0) as u32;
    let header = [0x3b03_1b01, 16, 1, to_code, 44];
    let common = [20, 0, 0x0052_7a01, 0x0110_7801, 0x1007_0c1b, 0x0190];
    let entry = [16, 28, to_code.wrapping_sub(52), 17, 0, 0];
    let unwind = [&header[..], &common, &entry].concat();
    let replaced = code[9..14].try_into().unwrap();
    Image {
        placement,
        text_size: code.len(),
        code,
        unwind: unwind.into_iter().flat_map(u32::to_le_bytes).collect(),
        redirects: vec![redirect(target, relay, placement.code)],
        drains: vec![Patch { at: placement.code + 9, to: relay + 9, replaced }],
        ..Image::default()
    }
}
