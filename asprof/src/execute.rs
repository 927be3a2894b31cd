//! Carries out a parsed command. The library never opens a user's file by name: we do, and check the writes.

use crate::Error;
use crate::command::{Action, Command, Format};
use crate::ffi::os;
use crate::file;
use crate::file::OldFile;
use crate::session::{Session, not_running};
use std::fs::File;
use std::io::Write;
use std::path::Path;

pub(crate) fn execute(mut session: Session, mut command: Command) -> Result<String, Error> {
    let action = command.action.or(command.format.as_ref().map(|_| Action::Dump));
    let action =
        action.ok_or_else(|| Error::invalid("the command has no action, such as `start`, `stop` or `status`"))?;
    if let Some(level) = command.log_level {
        session.set_log_level(level);
    }
    match action {
        Action::Query(_) | Action::Check if command.file.is_some() => {
            Err(Error::refused("file", "this action would overwrite it; use the returned text"))
        }
        Action::Query(name) => session.run(name),
        Action::Check => session.run(&format!("check,{}", session.render(&mut command.options, false)?)),
        Action::Start => start(&mut session, command, OldFile::Replace),
        Action::Resume => start(&mut session, command, OldFile::Append),
        Action::Stop | Action::Dump => match &command.format {
            Some(Format::Text(format)) => write_text(&mut session, action, format, &command),
            _ => finish_jfr(&mut session, action, &command),
        },
    }
}

fn start(session: &mut Session, mut command: Command, old: OldFile) -> Result<String, Error> {
    match (&command.file, &command.format) {
        (Some(_), Some(Format::Text(_))) => {
            return Err(Error::refused(
                "file",
                "a start writes only JFR; add `jfr`, or give the file to `stop` or `dump`",
            ));
        }
        (None, Some(Format::Jfr)) => return Err(Error::invalid("`jfr` needs a file: add `file=PATH`")),
        _ => drop(session.start(&mut command.options, command.file.as_deref(), old)?),
    };
    Ok(if command.quiet { "" } else { "Profiling started\n" }.into())
}

fn finish_jfr(session: &mut Session, action: Action, command: &Command) -> Result<String, Error> {
    if action == Action::Dump && command.format.is_none() {
        return Err(Error::invalid("`dump` needs a format, such as `collapsed`, `flamegraph` or `jfr`"));
    }
    if !session.is_running() {
        return Err(not_running());
    }
    if let Some(path) = &command.file
        && !(path.is_file() && is_being_recorded(session, &file::open_regular(path)?))
    {
        return Err(Error::refused("file", "JFR goes only to the file that `start` named; drop it"));
    }
    if action == Action::Dump {
        session.flush().map(|()| String::new())
    } else {
        session.stop(if command.quiet { "stop,quiet" } else { "stop" }).map(|(output, _)| output)
    }
}

fn write_text(session: &mut Session, action: Action, format: &str, command: &Command) -> Result<String, Error> {
    let running = session.is_running();
    let open = |path: &Path| match file::open_regular(path)? {
        file if running && is_being_recorded(session, &file) => {
            Err(Error::refused("file", "it would destroy the recording that is running there; choose another"))
        }
        file => Ok(file),
    };
    let file = command.file.as_deref().map(open).transpose()?;
    let items = command.style.iter().fold(format.to_string(), |items, item| items + "," + item);
    if action == Action::Stop && running {
        session.stop("stop")?;
    }
    let text = session.run_apart(&format!("dump,{items}"))?;
    let Some((mut file, path)) = file.zip(command.file.as_deref()) else { return Ok(text) };
    let written = os::without_signals(|| file.set_len(0).and_then(|()| file.write_all(text.as_bytes())));
    written.map(|()| String::new()).map_err(|error| Error::io("write", path, error))
}

/// Whether the running recording writes to this file.
fn is_being_recorded(session: &Session, file: &File) -> bool {
    match session.our_file() {
        Some(ours) => ours.is_some_and(|ours| os::is_same_file(ours.file.metadata(), file)),
        None => file::starts_as_recording(file) && !os::other_descriptors(file).is_empty(),
    }
}
