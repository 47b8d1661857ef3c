//! Who waited for whom, and whose doing it was.
//!
//! The trace is looked at in evenly spaced moments. At each, a process that waits points at the one that it waits for.
//! The time is charged to the end of that chain: a process that was not itself waiting.

/// Processes times moments, which bounds the memory; and the most moments.
const CELLS: usize = 1 << 22;
const MOST_MOMENTS: usize = 100_000;
/// The picture's columns.
pub const COLUMNS: usize = 200;
/// In place of a process that is not known, or was not traced.
const UNKNOWN: u32 = u32::MAX;

/// Of what begins at one moment in one process, the longest wait and absence, by the moments that end them.
#[derive(Clone, Copy, Default)]
struct Cell {
    waits_until: u32,
    target: u32,
    away_until: u32,
}

#[derive(Default)]
pub struct Waits {
    step_ns: u64,
    moments: usize,
    /// By process, and then by moment.
    cells: Vec<Cell>,
}

/// One process's part.
#[derive(Clone)]
pub struct Account {
    pub waited_ns: u64,
    /// The time that others waited because of it, directly or through others.
    pub caused_ns: u64,
    /// The time that others waited for it while it was waiting itself.
    pub passed_on_ns: u64,
    /// For each column: in what share of it the process waited, and in what share it held others up.
    pub picture: Vec<[f32; 2]>,
}

impl Waits {
    /// A trace names all its processes before its first event.
    pub fn sized(&mut self, processes: usize, length_ns: u64) -> &mut Self {
        if self.cells.is_empty() {
            self.moments = (CELLS / processes.max(1) / COLUMNS).clamp(1, MOST_MOMENTS / COLUMNS) * COLUMNS;
            self.step_ns = length_ns / self.moments as u64 + 1;
            self.cells = vec![Cell::default(); processes * self.moments];
        }
        self
    }

    /// The cell of the first moment between two times, and the first moment after them.
    fn cell(&mut self, process: usize, times: [u64; 2]) -> Option<(&mut Cell, u32)> {
        let [first, end] = times.map(|ns| ns.div_ceil(self.step_ns).min(self.moments as u64) as usize);
        self.cells
            .get_mut(process * self.moments + first)
            .filter(|_| first < end)
            .map(|cell| (cell, end as u32))
    }

    pub fn add(&mut self, process: usize, target: Option<usize>, times: [u64; 2]) {
        if let Some((cell, end)) = self.cell(process, times).filter(|(cell, end)| cell.waits_until < *end) {
            (cell.waits_until, cell.target) = (end, target.map_or(UNKNOWN, |target| target as u32));
        }
    }

    /// The program was doing something else, so whatever it had posted did not hold it up.
    pub fn add_absence(&mut self, process: usize, times: [u64; 2]) {
        if let Some((cell, end)) = self.cell(process, times) {
            cell.away_until = cell.away_until.max(end);
        }
    }

    pub fn accounts(&self, processes: usize) -> Vec<Account> {
        let empty = Account { waited_ns: 0, caused_ns: 0, passed_on_ns: 0, picture: vec![[0.0; 2]; COLUMNS] };
        let mut accounts = vec![empty; processes];
        // The waits of each that have begun. The latest is the one that holds it up.
        let (mut open, mut away_until) = (vec![Vec::<Cell>::new(); processes], vec![0; processes]);
        let mut targets = vec![None; processes];
        for moment in 0..self.moments {
            for (process, cells) in self.cells.chunks(self.moments).enumerate() {
                let open = &mut open[process];
                open.push(cells[moment]);
                while open.pop_if(|cell| cell.waits_until as usize <= moment).is_some() {}
                away_until[process] = cells[moment].away_until.max(away_until[process]);
                targets[process] = open
                    .last()
                    .filter(|_| away_until[process] as usize <= moment)
                    .map(|it| it.target as usize);
            }
            self.charge(&targets, moment * COLUMNS / self.moments, &mut accounts);
        }
        accounts
    }

    fn charge(&self, targets: &[Option<usize>], column: usize, accounts: &mut [Account]) {
        let (share, mut is_cause) = (COLUMNS as f32 / self.moments as f32, vec![false; targets.len()]);
        for ((process, target), cause) in targets.iter().enumerate().zip(causes(targets)) {
            let Some(target) = *target else { continue };
            accounts[process].waited_ns += self.step_ns;
            accounts[process].picture[column][0] += share;
            let Some(cause) = cause else { continue };
            accounts[cause].caused_ns += self.step_ns;
            accounts[target].passed_on_ns += if target == cause { 0 } else { self.step_ns };
            if !std::mem::replace(&mut is_cause[cause], true) {
                accounts[cause].picture[column][1] += share;
            }
        }
    }
}

/// The end of each process's chain. It has none if that is a cycle, or leads to a process that is not known.
fn causes(targets: &[Option<usize>]) -> Vec<Option<usize>> {
    let (mut causes, mut is_seen, mut chain) =
        (vec![None; targets.len()], vec![false; targets.len()], Vec::new());
    for mut at in 0..targets.len() {
        let cause = loop {
            match targets.get(at) {
                None => break None,
                Some(None) => break Some(at),
                Some(_) if is_seen[at] => break causes[at],
                Some(&Some(next)) => {
                    is_seen[at] = true;
                    chain.push(std::mem::replace(&mut at, next));
                }
            }
        };
        chain.drain(..).for_each(|link| causes[link] = cause);
    }
    causes
}

#[test]
fn a_wait_is_charged_to_the_end_of_its_chain_and_never_to_a_cycle() {
    let mut waits = Waits::default();
    waits.sized(6, 99_999);
    // 0 waits for 1, which for part of that time waits for 2. 3 is away for most of its wait. 4 and 5 are a cycle.
    waits.add(0, Some(1), [0, 1000]);
    waits.add(1, Some(2), [100, 900]);
    waits.add(3, Some(2), [0, 1000]);
    waits.add_absence(3, [0, 950]);
    waits.add(4, Some(5), [0, 70]);
    waits.add(5, Some(4), [0, 70]);
    let told =
        Vec::from_iter(waits.accounts(6).iter().map(|it| [it.waited_ns, it.caused_ns, it.passed_on_ns]));
    assert_eq!(told, [[1000, 0, 0], [800, 200, 800], [0, 1650, 0], [50, 0, 0], [70, 0, 0], [70, 0, 0]]);
}
