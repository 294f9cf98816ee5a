//! `paceline init`.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use paceline_catalog::SetupError;

const FILES: [(&str, &str); 2] = [
    ("paceline.toml", include_str!("../configs/starter.toml")),
    (
        "profile.toml",
        include_str!("../configs/profiles/starter.toml"),
    ),
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where paceline.toml and profile.toml go
    #[arg(value_name = "DIR", default_value = ".")]
    folder: PathBuf,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    let paths = FILES.map(|(name, _)| args.folder.join(name));
    if let Some(taken) = paths.iter().find(|path| path.exists()) {
        return Err(
            SetupError::new(taken.display(), "already exists, so nothing was written").into(),
        );
    }
    for (path, (_, text)) in paths.iter().zip(FILES) {
        let written = fs::create_dir_all(&args.folder)
            .and_then(|()| File::create_new(path)?.write_all(text.as_bytes()));
        written.map_err(|error| SetupError::unwritable(path.display(), &error))?;
    }

    let [config, profile] = paths.each_ref().map(|path| path.display());
    crate::print(&format!(
        "Wrote {config} and {profile}. Put your engines' addresses in the first, then:\n  \
         paceline doctor -c {config}\n  paceline bench {profile} -c {config}\n  paceline serve -c {config}\n"
    ));
    Ok(())
}
