//! drrun's command line, and the option string that DynamoRIO gets from it.

use anyhow::{Context, Result, bail};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub const USAGE: &str = "\
Runs a program under DynamoRIO. The program keeps drrun's process id.

Usage: drrun [OPTIONS] [-c CLIENT [CLIENT OPTIONS]] -- PROGRAM [ARGUMENTS]

  -c CLIENT       The client library: a path, or a name in the lib folder beside drrun
  -ops 'OPTIONS'  Options for DynamoRIO itself
  -early          Inject as DynamoRIO's own drrun does, before the dynamic loader. This also
                  takes static programs, but /proc/PID/exe then names libdynamorio.so
  -help           Print this help
  -version        Print the version

Examples:
  drrun -c libdynopt.so -- mysqld
  drrun -c libdynopt.so -help
  drrun -c libdyntrace.so -output ls.trace -- ls
";

/// DynamoRIO cuts off a longer option string.
const MAX_OPTIONS: usize = 2047;

/// A stop of the threads retries soon, but must sleep first: on a busy machine a thread that is stopped
/// again before it has left the last stop's signal handler overflows its signal stack. Nor may it
/// give up, since DynamoRIO would then detach from under a thread that still runs in it.
/// No copy of a closed descriptor is kept.
const DEFAULTS: &str = "-code_api -synch_with_sleep_time 1 -signal_stack_size 256K \
    -synch_thread_max_loops 4294967295 -synch_all_threads_max_loops 4294967295 \
    -no_dup_stdin_on_close -no_dup_stdout_on_close -no_dup_stderr_on_close";
/// DynamoRIO can follow an exec only by early injection, so a client does it instead.
/// The kernel places its memory, since the usual address lies in the way of a non-PIE program's heap.
const LATE: &str =
    " -no_early_inject -no_follow_children -no_emulate_brk -no_vm_base_near_app -vm_base 0x0";

pub struct Command {
    pub early: bool,
    /// DynamoRIO's option string, which names the client and holds its options.
    pub options: Vec<u8>,
    /// Whether the client is asked for its help, which needs no program.
    pub wants_help: bool,
    pub program: Vec<OsString>,
}

impl Command {
    pub fn parse(arguments: Vec<OsString>, libraries: &Path) -> Result<Self> {
        let mut arguments = arguments.into_iter().peekable();
        let (mut early, mut extra, mut client) = (false, Vec::new(), None);
        while let Some(option) = arguments.next_if(|argument| argument.as_bytes().starts_with(b"-"))
        {
            match option.as_bytes() {
                b"--" => break,
                b"-early" => early = true,
                b"-ops" => extra.push(arguments.next().context("-ops needs DynamoRIO's options")?),
                b"-c" => {
                    let name = arguments
                        .next()
                        .filter(|name| name != "--")
                        .context("-c needs a client")?;
                    let options: Vec<_> =
                        arguments.by_ref().take_while(|argument| argument != "--").collect();
                    client = Some((find_client(&name, libraries)?, options));
                    break;
                }
                _ => bail!(
                    "unknown option {}; the options are -c, -ops, -early, -help and -version",
                    option.display()
                ),
            }
        }
        let mut options = Vec::from([DEFAULTS, if early { "" } else { LATE }].concat());
        for text in extra {
            options.extend([b" ", text.as_bytes()].concat());
        }
        let mut wants_help = false;
        if let Some((path, arguments)) = client {
            wants_help = arguments
                .iter()
                .any(|argument| matches!(argument.as_bytes(), b"-h" | b"-help" | b"--help"));
            // This leaves the limit on open files alone, but the client must then pass on the calls that read it.
            options.extend(
                [b" -steal_fds 0 -client_lib `", spellable(path.as_os_str())?, b";0;"].concat(),
            );
            for argument in &arguments {
                options.extend(quoted(argument)?);
            }
            options.push(b'`');
        }
        if options.len() > MAX_OPTIONS {
            bail!(
                "the options take {} bytes, and DynamoRIO reads at most {MAX_OPTIONS}",
                options.len()
            );
        }
        Ok(Self { early, options, wants_help, program: arguments.collect() })
    }
}

fn find_client(name: &OsStr, libraries: &Path) -> Result<PathBuf> {
    let bare = !name.as_bytes().contains(&b'/');
    let places = [Some(PathBuf::from(name)), bare.then(|| libraries.join(name))];
    let Some(path) = places.into_iter().flatten().find_map(|path| path.canonicalize().ok()) else {
        let searched =
            if bare { format!(" here or in {}", libraries.display()) } else { String::new() };
        bail!("cannot find the client {}{searched}", name.display());
    };
    let mut magic = [0; 4];
    let read = std::fs::File::open(&path)
        .and_then(|mut file| std::io::Read::read_exact(&mut file, &mut magic));
    if read.is_err() || magic != *b"\x7fELF" {
        bail!("the client {} is not a readable shared library", path.display());
    }
    Ok(path)
}

/// DynamoRIO's option syntax has no escapes.
fn spellable(text: &OsStr) -> Result<&[u8]> {
    if let Some(&byte) = text.as_bytes().iter().find(|byte| b";`\n".contains(byte)) {
        bail!("DynamoRIO cannot pass on the {:?} in {}", char::from(byte), text.display());
    }
    Ok(text.as_bytes())
}

fn quoted(argument: &OsStr) -> Result<Vec<u8>> {
    let text = spellable(argument)?;
    if text.is_empty() {
        bail!("DynamoRIO cannot pass on an empty option");
    }
    let Some(quote) = br#""'"#.iter().copied().find(|quote| !text.contains(quote)) else {
        bail!("DynamoRIO cannot pass on both kinds of quotes in {}", argument.display());
    };
    Ok([&[quote], text, &[quote, b' ']].concat())
}
