//! Workers take numbers from a counter in another endpoint's memory, and put their results beside it.

use weftline::{Address, Endpoint, Key, Remote, Result, Rights};

const WORKERS: usize = 2;
const TASKS: u64 = 10;

/// The counter is the region's first word, and the results follow it.
fn place_of(task: u64) -> u64 {
    8 * (1 + task)
}

fn worker(owner: Address, key: Key) -> Result<()> {
    let mut endpoint = Endpoint::open()?;
    let table = Remote::new(endpoint.peer(&owner), key);
    loop {
        let task = endpoint.fetch_add(table, 1u64)?;
        if task >= TASKS {
            return Ok(());
        }
        endpoint.put_notify(table.at(place_of(task)), &(task * task).to_le_bytes(), task)?;
    }
}

fn main() -> Result<()> {
    let mut owner = Endpoint::open()?;
    let table = owner.allocate(place_of(TASKS) as usize, Rights::ALL)?;
    let (address, key) = (owner.address(), table.key());
    let workers: Vec<_> = (0..WORKERS).map(|_| std::thread::spawn(move || worker(address, key))).collect();

    for _ in 0..TASKS {
        let (notification, mut result) = (owner.notification()?, [0; 8]);
        table.read(notification.offset as usize, &mut result)?;
        let (task, square) = (notification.data, u64::from_le_bytes(result));
        println!("{:?} found that {task} squared is {square}", notification.peer);
        assert_eq!(square, task * task);
    }
    workers.into_iter().try_for_each(|worker| worker.join().expect("a worker panicked"))
}
