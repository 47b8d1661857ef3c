//! Plans, grants, and notifications by request.

use weftline::{Endpoint, Error, Fault, Key, Region, Remote, Rights, Row};

use crate::job::{Job, Plan, alone, pair};
use crate::support::*;

const LAYERS: usize = 3;

fn keys_of(regions: &[Region]) -> Vec<Key> {
    regions.iter().map(Region::key).collect()
}

fn tell_keys(job: &mut Job, keys: &[Key]) {
    keys.iter().for_each(|key| job.tell(key.to_bits()));
}

fn hear_keys(job: &mut Job, count: usize) -> Vec<Key> {
    (0..count).map(|_| Key::from_bits(job.hear())).collect()
}

fn filled(endpoint: &mut Endpoint, len: usize) -> Vec<Region> {
    (0..LAYERS).map(|layer| endpoint.register(pattern(len, layer), Rights::NONE).unwrap()).collect()
}

#[test]
fn pages_of_every_layer_go_and_come_back_with_one_notification() {
    // More pieces than a segment has, and then more bytes.
    const SHAPES: [(usize, usize); 2] = [(9001, 7), (11, 900_001)];
    let place = |page: usize, pages: usize| (page * 5 + 3) % pages;
    Plan::of(2).each_copy().run(
        |mut a, job| {
            for (_, (pages, page)) in ORIGINS.into_iter().flat_map(|origin| SHAPES.map(|it| (origin, it))) {
                let (keys, ours) = (hear_keys(job, LAYERS), filled(&mut a, pages * page));
                keys.iter().for_each(|&key| warm(&mut a, Remote::new(job.peer, key)));
                let plan = a.paged_plan(&keys_of(&ours), page).unwrap();
                let local = Vec::from_iter(0..pages as u32);
                let remote = Vec::from_iter((0..pages).map(|n| place(n, pages) as u32));
                a.transfer(plan.put(job.peer, &keys).pages(&local[..], &remote[..]).notify(4)).unwrap();
                ours.iter().for_each(|region| region.write(0, &vec![0; pages * page]).unwrap());
                let get = a.start_transfer(plan.get(job.peer, &keys).pages(local, remote));
                succeed(&mut a, get);
                for (layer, region) in ours.iter().enumerate() {
                    assert_same(&contents(region), &pattern(pages * page, layer));
                }
                exchange(&mut a, job.peer);
            }
        },
        |mut b, job| {
            for (origin, (pages, page)) in
                ORIGINS.into_iter().flat_map(|origin| SHAPES.map(|it| (origin, it)))
            {
                let pool = [(); LAYERS].map(|()| origin.offer(&mut b, job, pages * page, Rights::ALL));
                let notification = b.notification().unwrap();
                assert_eq!((notification.data, notification.len), (4, LAYERS * pages * page));
                for (layer, bytes) in pool.iter().map(contents).enumerate() {
                    let in_order = (0..pages).map(|n| &bytes[place(n, pages) * page..][..page]);
                    assert_same(&Vec::from_iter(in_order).concat(), &pattern(pages * page, layer));
                }
                exchange(&mut b, job.peer);
                assert_eq!(b.try_notification(), None);
            }
        },
    );
}

#[test]
fn revoking_a_grant_mid_put_stops_its_writes_and_leaves_the_pool_open() {
    Plan::of(2).each_copy().manual_lead().run(
        |mut a, job| {
            for origin in ORIGINS {
                let pool = origin.offer(&mut a, job, HUGE, Rights::ALL);
                exchange(&mut a, job.peer);
                let grant = a.grant(&[pool.key()], Rights::WRITE).unwrap();
                tell_keys(job, grant.keys());
                let mut first = [0];
                eventually(|| {
                    a.progress();
                    pool.read(0, &mut first).unwrap();
                    (first != [0]).then_some(())
                });
                grant.revoke();
                pool.write(0, &vec![0; HUGE]).unwrap();
                exchange(&mut a, job.peer);
                assert_same(&contents(&pool)[1..], &vec![0; HUGE - 1]);
                assert_eq!(a.notification().unwrap().data, 2);
                assert_eq!(a.try_notification(), None);
            }
        },
        |mut b, job| {
            let ours = b.register(pattern(HUGE, 0), Rights::NONE).unwrap();
            let plan = b.paged_plan(&[ours.key()], HUGE / 64).unwrap();
            for _ in ORIGINS {
                // The pool itself may be mapped here, or be known to the network card.
                let pool = offered(job);
                warm(&mut b, pool);
                exchange(&mut b, job.peer);
                let (keys, pages) = (hear_keys(job, 1), Vec::from_iter(0..64));
                let put = plan.put(job.peer, &keys).pages(&pages[..], &pages[..]).notify(1);
                assert_refused(b.transfer(put), Fault::BadKey);
                assert_refused(b.put(Remote::new(job.peer, keys[0]).at(1), &[1]), Fault::BadKey);
                b.put_notify(pool, &[1], 2).unwrap();
                exchange(&mut b, job.peer);
            }
        },
    );
}

#[test]
fn put_whose_writer_was_stopped_lands_nowhere_after_the_revocation() {
    Plan::of(2).each_copy().run(
        |mut a, job| {
            for origin in ORIGINS {
                let pool = origin.offer(&mut a, job, HUGE, Rights::ALL);
                let grant = a.grant(&[pool.key()], Rights::WRITE).unwrap();
                tell_keys(job, grant.keys());
                assert_eq!(a.notification().unwrap().key, grant.keys()[0].to_bits());
                job.stop();
                drop(grant);
                pool.write(0, &vec![0; HUGE]).unwrap();
                job.resume();
                exchange(&mut a, job.peer);
                assert_same(&contents(&pool), &vec![0; HUGE]);
                assert_eq!(a.try_notification(), None);
            }
        },
        |mut b, job| {
            let bytes = pattern(HUGE, 0);
            for _ in ORIGINS {
                let (pool, granted) = (offered(job), offered(job));
                warm(&mut b, pool);
                let refusal =
                    std::iter::repeat_with(|| b.put_notify(granted, &bytes, 1)).find(Result::is_err);
                assert_refused(refusal.unwrap(), Fault::BadKey);
                exchange(&mut b, job.peer);
            }
        },
    );
}

#[test]
fn transfer_that_is_cancelled_or_loses_its_region_gives_no_notification() {
    Plan::of(2).each_copy().run(
        |mut a, job| {
            let (keys, ours) = (hear_keys(job, 1), a.register(pattern(HUGE, 0), Rights::NONE).unwrap());
            let plan = a.paged_plan(&[ours.key()], HUGE).unwrap();
            let peer = job.peer;
            let put = |data| plan.put(peer, &keys).pages([0; 8], [0; 8]).notify(data);
            exchange(&mut a, peer);
            job.stop();
            let [cancelled, bereft] = [1, 2].map(|data| a.start_transfer(put(data)));
            a.progress();
            a.cancel(cancelled);
            ours.revoke().unwrap().fill(0xff);
            job.resume();
            for operation in [cancelled, bereft] {
                assert!(matches!(fail(&mut a, operation).0, Error::Cancelled));
            }
            assert_says(a.transfer(put(3)), "region 0 is not one that is open");
            a.put_notify(Remote::new(peer, keys[0]), &[1], 4).unwrap();
            exchange(&mut a, peer);
        },
        |mut b, job| {
            let pool = Origin::Registered.offer(&mut b, job, HUGE, Rights::ALL);
            exchange(&mut b, job.peer);
            assert_eq!(b.notification().unwrap().data, 4);
            assert!(!contents(&pool).contains(&0xff));
            exchange(&mut b, job.peer);
        },
    );
}

#[test]
fn transfer_ends_when_its_peer_is_killed() {
    pair(
        |mut a, job| {
            let (keys, ours) = (hear_keys(job, 1), a.register(vec![1; HUGE], Rights::NONE).unwrap());
            let plan = a.paged_plan(&[ours.key()], HUGE).unwrap();
            exchange(&mut a, job.peer);
            job.stop();
            let put = a.start_transfer(plan.put(job.peer, &keys).pages([0; 8], [0; 8]));
            a.progress();
            job.kill();
            assert_gone(a.wait(put).unwrap().result, job.peer);
        },
        |mut b, job| {
            let _pool = Origin::Registered.offer(&mut b, job, HUGE, Rights::ALL);
            exchange(&mut b, job.peer);
            job.meet();
        },
    );
}

#[test]
fn notifications_are_taken_by_value_and_a_wait_ends_when_its_peer_leaves() {
    pair(
        |mut a, job| {
            let _region = Origin::Registered.offer(&mut a, job, 1, Rights::ALL);
            let from = Some(job.peer);
            assert_eq!(a.notification_from(None, Some(3)).unwrap().data, 3);
            assert_eq!(a.try_notification_from(from, Some(3)).unwrap(), None);
            job.kill();
            assert_gone(a.notification_from(from, Some(3)), job.peer);
            assert_eq!([(); 2].map(|()| a.notification_from(from, None).unwrap().data), [1, 2]);
            assert_gone(a.try_notification_from(from, None), job.peer);
        },
        |mut b, job| {
            let remote = offered(job);
            (1..=3).for_each(|data| b.put_notify(remote, &[1], data).unwrap());
            job.meet();
        },
    );
}

#[test]
fn grant_has_no_more_rights_than_it_was_given_and_ends_with_its_region() {
    alone(|mut a, _| {
        let (region, this) = (a.register(vec![5; 8], Rights::READ | Rights::WRITE).unwrap(), a.address());
        assert_says(a.grant(&[region.key()], Rights::ALL), "lacks a right");
        let grant = a.grant(&[region.key()], Rights::READ).unwrap();
        assert_says(a.grant(grant.keys(), Rights::READ), "not one that is open");
        let (remote, mut byte) = (Remote::new(a.peer(&this), grant.keys()[0]), [0]);
        a.get(remote, &mut byte).unwrap();
        assert_eq!(byte, [5]);
        assert_refused(a.put(remote, &byte), Fault::Forbidden);
        drop(region);
        assert_refused(a.get(remote, &mut byte), Fault::BadKey);
    });
}

#[test]
fn rows_go_under_their_own_keys_and_bad_ones_are_named() {
    alone(|mut a, _| {
        let (ours, this) = (filled(&mut a, 8), a.address());
        let theirs = [(); 2].map(|()| a.allocate(4, Rights::ALL).unwrap());
        let (this, keys) = (a.peer(&this), keys_of(&theirs));
        let row = |region, key, local, remote| Row { region, key, local, remote, len: 2 };
        let plan =
            a.plan(&keys_of(&ours), vec![row(2, 1, 6, 0), row(0, 0, 1, 2), row(1, 1, 0, 2)], 0).unwrap();
        a.transfer(plan.put(this, &keys)).unwrap();
        assert_eq!(contents(&theirs[0]), [&[0, 0], &pattern(8, 0)[1..3]].concat());
        assert_eq!(contents(&theirs[1]), [&pattern(8, 2)[6..], &pattern(8, 1)[..2]].concat());

        assert_says(a.transfer(plan.put(this, &keys[..1])), "needs 2 keys");
        assert_says(a.transfer(plan.put(this, &keys).pages([0], [0])), "no page size");
        assert_says(a.transfer(plan.get(this, &keys).notify(1)), "only a put");
        assert_says(a.plan(&keys_of(&ours), vec![row(3, 0, 0, 0)], 0), "past the plan's 3");
        assert_says(a.plan(&keys_of(&ours), vec![row(0, 0, 7, 0)], 0), "outside a region of 8");
    });
}
