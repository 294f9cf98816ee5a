//! The energy that an engine's hardware uses, from the counters of NVML, RAPL or a DCGM exporter.

mod dcgm;
mod gpus;
mod nvml;
mod rapl;

use paceline_catalog::Backend;

use crate::descendants::KeeperIds;

use dcgm::Dcgm;
use gpus::{EngineGpus, GpuList};
use nvml::NvmlCounters;
use rapl::Rapl;

const POWERCAP: &str = "/sys/class/powercap";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PowerReading {
    /// A counter, as it stands now.
    Joules(f64),
    /// A counter, as it stood when an exporter last looked.
    SampledJoules(f64),
    /// From hardware that keeps no counter. It is a recent average.
    Watts(f64),
}

pub(crate) enum PowerSource {
    Nvml(NvmlCounters),
    Rapl(Rapl),
    Dcgm(Dcgm),
}

impl PowerSource {
    /// `keeper` is given if we started the engine.
    pub(crate) fn of(backend: &Backend, keeper: Option<KeeperIds>) -> Option<Self> {
        let is_bundled = backend.config.weights.is_some() && keeper.is_none();
        let engine_gpus = || match keeper {
            Some(keeper) => EngineGpus::of_engine(keeper),
            None if is_bundled => EngineGpus::of_this_process(),
            None => EngineGpus::Unknown,
        };
        let Some(named) = backend.config.power.as_deref().map(str::trim) else {
            // Unasked, only an engine that runs here for certain is taken to be what this machine draws.
            let runs_here = keeper.is_some() || is_bundled;
            return runs_here.then(|| Self::detect(engine_gpus())).flatten();
        };

        let lowercase = named.to_lowercase();
        if let Some(numbers) = lowercase.strip_prefix("nvml:") {
            return NvmlCounters::open(Some(&GpuList::parse(numbers))).map(Self::Nvml);
        }
        match lowercase.as_str() {
            "none" => None,
            "nvml" => NvmlCounters::open(engine_gpus().list().as_ref()).map(Self::Nvml),
            "rapl" => Rapl::open(POWERCAP.as_ref()).map(Self::Rapl),
            url if url.starts_with("http") => {
                Dcgm::open(named, || engine_gpus().list()).map(Self::Dcgm)
            }
            _ => Rapl::open(named.as_ref()).map(Self::Rapl),
        }
    }

    fn detect(gpus: EngineGpus) -> Option<Self> {
        match gpus {
            EngineGpus::These(list) => NvmlCounters::open(Some(&list)).map(Self::Nvml),
            EngineGpus::None => Rapl::open(POWERCAP.as_ref()).map(Self::Rapl),
            EngineGpus::Unknown => None,
        }
    }

    pub(crate) async fn read(&mut self) -> Option<PowerReading> {
        match self {
            Self::Nvml(counters) => counters.read(),
            Self::Rapl(rapl) => rapl.read_joules().map(PowerReading::Joules),
            Self::Dcgm(exporter) => exporter.read().await,
        }
    }
}
