//! `/etc/weftline.conf` and its manual page, written from the command's own list of the settings.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde::Deserialize;

use crate::shell;

const SITE_FILE: &str = "WEFTLINE_SITE_FILE";

#[derive(Deserialize)]
pub struct Settings {
    settings: Vec<Setting>,
}

#[derive(Deserialize)]
struct Setting {
    variable: String,
    default: String,
    help: String,
}

impl Settings {
    pub fn of(command: &Path) -> Result<Self> {
        let mut info = Command::new(command);
        info.args(["info", "--json"]).env_clear().envs([(SITE_FILE, "none"), ("WEFTLINE_LINKS", "shm")]);
        let mut listed: Self = serde_json::from_str(&shell::output(&mut info)?)?;
        listed.settings.retain(|setting| setting.variable != SITE_FILE);
        Ok(listed)
    }

    /// Every line is a comment, so that a later release's defaults take effect.
    pub fn site_file(&self) -> String {
        let mut text = String::from(
            "# Weftline's defaults on this host: see weftline.conf(5). The environment overrides them.\n",
        );
        for Setting { variable, default, help } in &self.settings {
            text += &format!("\n# {help}\n#{variable}={default}\n");
        }
        text
    }

    pub fn manual_page(&self) -> String {
        // Backquotes become bold.
        let roff = |text: &str| -> String {
            let fonts = [r"\fR", r"\fB"].into_iter().cycle();
            let text = text.replace('\\', r"\e").replace('-', r"\-");
            fonts.zip(text.split('`')).flat_map(|(font, part)| [font, part]).collect()
        };
        let entries = self.settings.iter().map(|Setting { variable, default, help }| {
            format!(".TP\n{}\n{}\n", roff(&format!("`{variable}`={default}")), roff(help))
        });
        include_str!("../../../packaging/weftline.conf.5.in")
            .replace("@SETTINGS@\n", &String::from_iter(entries))
    }
}
