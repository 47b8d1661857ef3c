//! Shell completions and manual pages, made from the command's own definition.

use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use crate::{Command, output};

pub fn completions(shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "weftline", &mut script);
    output::print(String::from_utf8(script)?.trim_end())
}

pub fn pages(folder: &Path) -> Result<()> {
    clap_mangen::generate_to(Command::command(), folder)
        .with_context(|| format!("cannot write to {}", folder.display()))
}
