//! The RDMA ports in `weftline info`.

use serde::Serialize;
use weftline::Config;
use weftline::config::RdmaPort;

use crate::output::table;

#[derive(Serialize)]
pub struct Rdma {
    ports: Vec<Port>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct Port {
    name: String,
    fabric: &'static str,
    state: &'static str,
    rate: Option<String>,
    mtu: u32,
    numa_node: Option<u32>,
    gids: Vec<Gid>,
    features: Vec<&'static str>,
    problem: Option<String>,
}

#[derive(Serialize)]
struct Gid {
    index: u32,
    address: String,
    kind: &'static str,
}

impl Rdma {
    pub fn gather(config: &Config) -> Self {
        let report = config.rdma_report();
        Self { ports: report.ports.into_iter().map(Port::of).collect(), warnings: report.warnings }
    }

    /// Nothing where there is no port, as the link's own row says why.
    pub fn text(&self) -> Option<String> {
        let headings = ["RDMA port", "state", "rate", "MTU", "GIDs", ""];
        let ports = table(&headings, &[3], self.ports.iter().map(Port::cells));
        let notes: String = self.warnings.iter().map(|warning| format!("\nnote: {warning}")).collect();
        (!self.ports.is_empty()).then(|| ports + &notes)
    }
}

impl Port {
    fn of(port: RdmaPort) -> Self {
        let RdmaPort { name, fabric, state, rate, mtu, numa_node, gids, features, problem, .. } = port;
        let gids = gids.into_iter().map(|(index, gid, kind)| Gid { index, address: gid.to_string(), kind });
        Self { name, fabric, state, rate, mtu, numa_node, gids: gids.collect(), features, problem }
    }

    fn cells(&self) -> Vec<String> {
        let gids = self.gids.iter().map(|gid| format!("{} {} ({})", gid.index, gid.address, gid.kind));
        let notes = [
            self.problem.as_ref().map(|problem| format!("not used: it {problem}")),
            self.numa_node.map(|node| format!("NUMA node {node}")),
            Some(self.features.join(", ")),
        ];
        vec![
            format!("{} {}", self.name, self.fabric),
            self.state.into(),
            self.rate.clone().unwrap_or_default(),
            self.mtu.to_string(),
            gids.collect::<Vec<_>>().join("\n"),
            notes.into_iter().flatten().collect::<Vec<_>>().join("\n"),
        ]
    }
}
