//! Which of a machine's GPUs are an engine's own.

use std::sync::OnceLock;

use nvml_wrapper::{Device, Nvml};
use sysinfo::{ProcessRefreshKind, System, UpdateKind};

use crate::descendants::{Descendants, KeeperIds, inspect};

/// GPUs by number, or by the start of their UUID, as `CUDA_VISIBLE_DEVICES` lists them.
#[derive(Debug)]
pub(super) struct GpuList(Vec<String>);

pub(super) enum EngineGpus {
    These(GpuList),
    /// No GPU is in use.
    None,
    /// Some are, by processes that may be its own, as those in a container are.
    Unknown,
}

impl GpuList {
    pub(super) fn parse(text: &str) -> Self {
        Self(
            text.split(',')
                .map(|name| name.trim().to_lowercase())
                .collect(),
        )
    }

    pub(super) fn contains(&self, number: &str, uuid: &str) -> bool {
        let uuid = uuid.to_lowercase();
        self.0
            .iter()
            .any(|name| name == number || (name.starts_with("gpu-") && uuid.starts_with(name)))
    }
}

impl EngineGpus {
    pub(super) fn of_engine(keeper: KeeperIds) -> Self {
        Self::of_processes(&Descendants::of(keeper).list())
    }

    pub(super) fn of_this_process() -> Self {
        Self::of_processes(&[std::process::id()])
    }

    pub(super) fn list(self) -> Option<GpuList> {
        match self {
            Self::These(list) => Some(list),
            Self::None | Self::Unknown => None,
        }
    }

    /// The driver knows best which processes use a GPU. Failing that, their environment may tell.
    fn of_processes(ids: &[u32]) -> Self {
        let mut own = Vec::new();
        let mut is_any_in_use = false;
        for (_, device) in devices() {
            let users = device.running_compute_processes().unwrap_or_default();
            is_any_in_use |= !users.is_empty();
            if users.iter().any(|user| ids.contains(&user.pid)) {
                own.extend(device.uuid().ok().map(|uuid| uuid.to_lowercase()));
            }
        }

        if !own.is_empty() {
            return Self::These(GpuList(own));
        }

        let has_driver = devices().next().is_some();
        match visible_devices(ids) {
            Some(list) if is_any_in_use || !has_driver => Self::These(list),
            _ if is_any_in_use => Self::Unknown,
            _ => Self::None,
        }
    }
}

/// Each with its number. There are none without NVIDIA's driver.
pub(super) fn devices() -> impl Iterator<Item = (u32, Device<'static>)> {
    static LIBRARY: OnceLock<Option<Nvml>> = OnceLock::new();
    let library = LIBRARY.get_or_init(|| Nvml::init().ok());
    library.iter().flat_map(|nvml| {
        let numbers = 0..nvml.device_count().unwrap_or(0);
        numbers.filter_map(|number| Some((number, nvml.device_by_index(number).ok()?)))
    })
}

fn visible_devices(ids: &[u32]) -> Option<GpuList> {
    let mut system = System::new();
    let details = ProcessRefreshKind::nothing().with_environ(UpdateKind::Always);
    // The youngest first, since a shell's children have the setting that it gave them.
    let processes = inspect(&mut system, ids, details).into_iter().rev();
    let mut variables = processes.flat_map(|process| process.environ());
    let value =
        variables.find_map(|variable| variable.to_str()?.strip_prefix("CUDA_VISIBLE_DEVICES="))?;
    (!value.is_empty()).then(|| GpuList::parse(value))
}
