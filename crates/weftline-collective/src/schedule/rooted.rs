//! Data that flows to a root or from it. Each of these has a barrier too, by which ranks that only send learn of one
//! that disagrees or has died.

use super::Writer;
use crate::block::Block;

/// Our neighbours in a tree over `len` places, whose root is at `first`.
#[derive(Clone, Copy)]
struct Tree {
    len: usize,
    first: usize,
    own: usize,
    is_chain: bool,
}

impl Tree {
    /// A chain sends each piece once, and a binomial tree has the first piece there sooner.
    fn new(len: usize, (first, own): (usize, usize), pieces: usize) -> Self {
        let depth = len.next_power_of_two().ilog2() as usize;
        Self { len, first, own: (own + len - first) % len, is_chain: pieces + len < pieces * depth + 2 }
    }

    fn parent(self) -> Option<usize> {
        let back = if self.is_chain { 1 } else { 1 << self.own.checked_ilog2()? };
        Some((self.own.checked_sub(back)? + self.first) % self.len)
    }

    fn children(self) -> impl Iterator<Item = usize> {
        let nearest = if self.is_chain { 1 } else { (self.own + 1).next_power_of_two() };
        let distances = std::iter::successors(Some(nearest), move |&it| (!self.is_chain).then_some(2 * it));
        distances
            .map(move |it| self.own + it)
            .take_while(move |&it| it < self.len)
            .map(move |it| (it + self.first) % self.len)
    }
}

impl Writer<'_> {
    /// It goes to one rank of each host, and from there to the others.
    pub(super) fn broadcast(&mut self, root: usize, input: Option<Block>, output: Block) {
        // Between hosts, the root's link would carry long data once for each.
        let is_cheap =
            self.topology.is_on_one_host() || self.topology.size() == 2 || output.len <= self.sizes.short;
        if self.topology.has_one_round() && is_cheap {
            return self.broadcast_in_one_round(root, input, output);
        }
        self.barrier();
        let (rank, hosts, host_of) = (self.topology.rank(), &self.topology.hosts, &self.topology.host_of);
        let head_of = |host: usize| if host == host_of[root] { root } else { hosts[host][0] };
        let (neighbours, head) = (&hosts[host_of[rank]], head_of(host_of[rank]));
        let place = |rank| neighbours.partition_point(|&it| it < rank);
        let piece = self.sizes.piece;
        let pieces = output.len.div_ceil(piece);
        let within = Tree::new(neighbours.len(), (place(head), place(rank)), pieces);
        let between = (rank == head).then(|| Tree::new(hosts.len(), (host_of[root], host_of[rank]), pieces));
        let parent =
            between.map_or(within.parent().map(|place| neighbours[place]), |tree| tree.parent().map(head_of));
        for index in 0..=pieces {
            if let Some(parent) = parent.filter(|_| index < pieces) {
                self.plan.receive(parent, output.part(index * piece, piece));
            }
            // The next piece comes while this one goes.
            let Some(offset) = index.checked_sub(1).map(|index| index * piece) else { continue };
            let far = between.into_iter().flat_map(Tree::children).map(head_of);
            for child in far.chain(within.children().map(|place| neighbours[place])) {
                self.plan.send(child, input.unwrap_or(output).part(offset, piece));
            }
        }
        input.into_iter().for_each(|input| self.plan.copy(input, output));
    }

    /// The data is the root's word in the barrier.
    fn broadcast_in_one_round(&mut self, root: usize, input: Option<Block>, output: Block) {
        let all = &self.topology.all;
        (1..all.len()).for_each(|distance| self.plan.send(all.ahead(distance), input.unwrap_or_default()));
        for from in (1..all.len()).map(|distance| all.behind(distance)) {
            self.plan.receive(from, if from == root { output } else { Block::default() });
        }
        input.into_iter().for_each(|input| self.plan.copy(input, output));
    }

    pub(super) fn gather(&mut self, root: usize, input: Block, outputs: &[Block]) {
        if self.topology.rank() != root {
            self.plan.send(root, input);
        }
        for (rank, &output) in outputs.iter().enumerate() {
            if rank == root { self.plan.copy(input, output) } else { self.plan.receive(rank, output) }
        }
        self.barrier();
    }

    pub(super) fn scatter(&mut self, root: usize, inputs: &[Block], output: Block) {
        if self.topology.rank() != root {
            self.plan.receive(root, output);
        }
        for (rank, &input) in inputs.iter().enumerate() {
            if rank == root { self.plan.copy(input, output) } else { self.plan.send(rank, input) }
        }
        self.barrier();
    }
}
