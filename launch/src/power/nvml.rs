//! The energy counters of this machine's NVIDIA GPUs. NVML's numbers are of whole GPUs, so MIG slices
//! are counted once.

use nvml_wrapper::Device;

use super::PowerReading;
use super::gpus::{GpuList, devices};

pub(crate) struct NvmlCounters {
    devices: Vec<Device<'static>>,
}

impl NvmlCounters {
    /// Of these GPUs, or of all.
    pub(super) fn open(wanted: Option<&GpuList>) -> Option<Self> {
        let is_wanted = |(number, device): &(u32, Device)| {
            wanted.is_none_or(|list| {
                list.contains(&number.to_string(), &device.uuid().unwrap_or_default())
            })
        };
        let devices: Vec<Device> = devices()
            .filter(is_wanted)
            .map(|(_, device)| device)
            .collect();
        (!devices.is_empty()).then_some(Self { devices })
    }

    /// GPUs before Volta keep no counter.
    pub(super) fn read(&self) -> Option<PowerReading> {
        let millijoules: Result<u64, _> = self
            .devices
            .iter()
            .map(Device::total_energy_consumption)
            .sum();
        if let Ok(millijoules) = millijoules {
            return Some(PowerReading::Joules(millijoules as f64 / 1e3));
        }
        let milliwatts: Result<u32, _> = self.devices.iter().map(Device::power_usage).sum();
        Some(PowerReading::Watts(f64::from(milliwatts.ok()?) / 1e3))
    }
}
