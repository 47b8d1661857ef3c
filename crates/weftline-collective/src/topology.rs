//! Where a group's ranks are, and so with whom one of them trades.

/// Up to this many ranks trade short data all with all, which takes one trip where doubling takes two.
pub const MOST_IN_ONE_ROUND: usize = 4;

/// Some ranks, and our place among them.
#[derive(Clone, Debug)]
pub(crate) struct Team {
    pub ranks: Vec<usize>,
    pub own: usize,
}

impl Team {
    fn of(ranks: Vec<usize>, rank: usize) -> Self {
        Self { own: ranks.iter().position(|&it| it == rank).expect("a rank is in its own teams"), ranks }
    }

    pub fn len(&self) -> usize {
        self.ranks.len()
    }

    /// The place that is `distance` after ours, going round.
    pub fn ahead(&self, distance: usize) -> usize {
        (self.own + distance) % self.len()
    }

    /// The rank that is `distance` before us.
    pub fn behind(&self, distance: usize) -> usize {
        self.ranks[self.ahead(self.len() - distance)]
    }
}

/// The way of short data: up to a parent, through the rounds of those that have none, and back down.
#[derive(Clone, Debug, Default)]
pub(crate) struct Doubling {
    pub parent: Option<usize>,
    pub children: Vec<usize>,
    pub rounds: Vec<Team>,
}

/// A group as one of its ranks sees it.
#[derive(Clone, Debug)]
pub struct Topology {
    pub(crate) all: Team,
    /// The ranks of each host, and the host of each rank.
    pub(crate) hosts: Vec<Vec<usize>>,
    pub(crate) host_of: Vec<usize>,
    /// Long data goes along our row, and then our column. Where all hosts have as many ranks, those are the rows.
    /// Otherwise there is one.
    pub(crate) rows: Vec<Vec<usize>>,
    pub(crate) row: Team,
    pub(crate) column: Team,
    pub(crate) doubling: Doubling,
}

impl Topology {
    /// `hosts` has a name for each rank's.
    pub fn new<H: Ord>(rank: usize, names: impl IntoIterator<Item = H>) -> Self {
        let (mut numbers, mut hosts, mut host_of) =
            (std::collections::BTreeMap::new(), Vec::new(), Vec::new());
        for (rank, name) in names.into_iter().enumerate() {
            let host = *numbers.entry(name).or_insert(hosts.len());
            hosts.resize(hosts.len().max(host + 1), Vec::new());
            hosts[host].push(rank);
            host_of.push(host);
        }
        let all = Team::of(Vec::from_iter(0..host_of.len()), rank);
        let is_regular = hosts.iter().all(|host| host.len() == hosts[0].len());
        let rows = if is_regular { hosts.clone() } else { vec![all.ranks.clone()] };
        let row = Team::of(rows[if is_regular { host_of[rank] } else { 0 }].clone(), rank);
        let column = Team::of(rows.iter().map(|ranks| ranks[row.own]).collect(), rank);
        let doubling = match &hosts[host_of[rank]][..] {
            _ if hosts.len() == 1 => Doubling::among(&all),
            [first, others @ ..] if *first == rank => {
                let mut doubling =
                    Doubling::among(&Team::of(hosts.iter().map(|host| host[0]).collect(), rank));
                doubling.children.splice(..0, others.iter().copied());
                doubling
            }
            neighbours => Doubling { parent: Some(neighbours[0]), ..Doubling::default() },
        };
        Self { all, hosts, host_of, rows, row, column, doubling }
    }

    /// Ours.
    pub fn rank(&self) -> usize {
        self.all.own
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.all.len()
    }

    /// Whether all the ranks share memory.
    pub(crate) fn is_on_one_host(&self) -> bool {
        self.hosts.len() == 1
    }

    /// Whether it has several ranks, and few enough on one host for [exchanges](crate::Exchange).
    pub fn suits_exchanges(&self) -> bool {
        self.size() > 1 && self.is_on_one_host() && self.has_one_round()
    }

    /// Whether short data goes from each rank straight to every other.
    pub(crate) fn has_one_round(&self) -> bool {
        self.size() <= MOST_IN_ONE_ROUND && [1, self.size()].contains(&self.hosts.len())
    }
}

impl Doubling {
    fn among(team: &Team) -> Self {
        let (Team { ranks, own }, core) = (team, 1 << team.len().ilog2());
        if team.len() <= MOST_IN_ONE_ROUND {
            return Self { rounds: vec![team.clone()], ..Self::default() };
        } else if *own >= core {
            return Self { parent: Some(ranks[own - core]), ..Self::default() };
        }
        let pair = |bit: usize| Team::of(vec![ranks[own & !bit], ranks[own | bit]], ranks[*own]);
        let rounds = (0..core.ilog2()).map(|round| pair(1 << round)).collect();
        Self { parent: None, children: Vec::from_iter(ranks.get(own + core).copied()), rounds }
    }
}
