//! The energy counters of a machine's CPU packages, from Linux's powercap folder.

use std::fs;
use std::path::{Path, PathBuf};

pub(crate) struct Rapl {
    packages: Vec<Package>,
}

struct Package {
    folder: PathBuf,
    /// What its counter read last, in microjoules. It starts over every few minutes.
    counter: Option<u64>,
    used_microjoules: u64,
}

impl Rapl {
    pub(super) fn open(powercap: &Path) -> Option<Self> {
        let zones = fs::read_dir(powercap)
            .ok()?
            .flatten()
            .map(|entry| entry.path());
        let package = |folder| Package {
            folder,
            counter: None,
            used_microjoules: 0,
        };
        let packages: Vec<Package> = zones.filter(|zone| is_package(zone)).map(package).collect();
        (!packages.is_empty()).then_some(Self { packages })
    }

    /// Since the first reading.
    pub(super) fn read_joules(&mut self) -> Option<f64> {
        let microjoules: Option<u64> = self.packages.iter_mut().map(Package::read).sum();
        Some(microjoules? as f64 / 1e6)
    }
}

impl Package {
    fn read(&mut self) -> Option<u64> {
        let now = self.number("energy_uj")?;
        let before = self.counter.replace(now).unwrap_or(now);
        let wrapped = if now < before {
            self.number("max_energy_range_uj")?
        } else {
            0
        };
        self.used_microjoules += (now + wrapped).checked_sub(before)?;
        Some(self.used_microjoules)
    }

    fn number(&self, file: &str) -> Option<u64> {
        fs::read_to_string(self.folder.join(file))
            .ok()?
            .trim()
            .parse()
            .ok()
    }
}

/// A package's parts, such as `intel-rapl:0:0`, are counted in it, and the platform's zone holds all the packages.
fn is_package(zone: &Path) -> bool {
    let name = zone.file_name().unwrap_or_default().to_string_lossy();
    let is_top_level = name
        .strip_prefix("intel-rapl:")
        .is_some_and(|number| number.parse::<u32>().is_ok());
    let is_platform =
        fs::read_to_string(zone.join("name")).is_ok_and(|name| name.starts_with("psys"));
    is_top_level && !is_platform
}
