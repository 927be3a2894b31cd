//! Tests on a real libasyncProfiler.so: the bundled one, or the one that `ASPROF_LIB` names.
#![cfg(target_os = "linux")]

mod abi;
mod any_version;
mod attributes;
mod awaits;
mod capture;
mod catcher;
mod catcher_files;
mod catcher_live;
mod commands;
mod events;
mod generated;
mod hooks;
mod host;
mod loading;
mod measure;
mod process;
mod recordings;
mod support;
mod tasks;
mod why;
