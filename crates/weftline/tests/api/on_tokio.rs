//! Futures, streams and calls under tokio, driven by its reactor or by our thread.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::{Builder, Runtime};
use weftline::rpc::{Client, Server};
use weftline::stream::{Listener, Stream};
use weftline::{Buffer, SharedEndpoint};

use crate::job::{Job, Plan, sharing};
use crate::shared::assert_goes_idle;
use crate::streams;
use crate::support::{LONG, assert_same, pattern};

fn one_thread() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

fn driving(endpoint: &SharedEndpoint) -> Runtime {
    let runtime = Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
    runtime.spawn(endpoint.drive_on_tokio());
    runtime
}

async fn check_echo(mut stream: Stream, seed: usize) {
    let (mut writer, sent) = (stream.clone(), pattern(4 * LONG, seed));
    let writing = tokio::spawn(async move {
        writer.write_all(&pattern(4 * LONG, seed)).await.unwrap();
        AsyncWriteExt::shutdown(&mut writer).await.unwrap();
    });
    let mut back = Vec::new();
    stream.read_to_end(&mut back).await.unwrap();
    assert_same(&back, &sent);
    writing.await.unwrap();
}

async fn echo_twice(listener: Listener) {
    for _ in 0..2 {
        let mut stream = listener.start_accept().await.unwrap();
        tokio::io::copy(&mut stream.clone(), &mut stream).await.unwrap();
    }
}

fn echo_on_tokio(endpoint: SharedEndpoint, job: &mut Job) {
    driving(&endpoint).block_on(echo_twice(streams::listen(&endpoint, job)));
}

#[test]
fn streams_work_with_and_without_the_driving_task() {
    sharing(
        |endpoint, job| {
            one_thread().block_on(check_echo(streams::open(&endpoint, job), 1));
            driving(&endpoint).block_on(async {
                check_echo(Stream::start_open(&endpoint, job.peer, streams::PORT).await.unwrap(), 2).await;
            });
        },
        echo_on_tokio,
    );
}

#[test]
fn driving_task_needs_no_thread_of_ours_and_ends_with_the_endpoint() {
    Plan::of(2).manual_lead().share(
        |endpoint, job| {
            job.meet();
            one_thread().block_on(async {
                let driver = tokio::spawn(endpoint.drive_on_tokio());
                for seed in 0..2 {
                    check_echo(Stream::start_open(&endpoint, job.peer, streams::PORT).await.unwrap(), seed)
                        .await;
                }
                drop(endpoint);
                driver.await.unwrap().unwrap();
            });
        },
        echo_on_tokio,
    );
}

#[test]
fn tasks_make_and_serve_calls() {
    const TASKS: usize = 16;
    const ROUNDS: usize = 20;
    sharing(
        |endpoint, job| {
            let (runtime, client) = (driving(&endpoint), Client::new(&endpoint, job.peer, 1));
            let talk = async |client: Client, task: usize| {
                for round in 0..ROUNDS {
                    let body = pattern(round * 1000, task);
                    let mut reply = client.start_call(&[task as u8], body.clone()).await.unwrap();
                    assert_eq!(reply.header(), [task as u8]);
                    assert_same(&reply.recv_body(vec![0; body.len()]).await.buffer.into_vec(), &body);
                }
            };
            job.meet();
            let tasks = Vec::from_iter((0..TASKS).map(|task| runtime.spawn(talk(client.clone(), task))));
            tasks.into_iter().for_each(|task| runtime.block_on(task).unwrap());
            job.meet();
        },
        |endpoint, job| {
            let (runtime, server) = (driving(&endpoint), Server::new(&endpoint, 1).unwrap());
            job.meet();
            for _ in 0..TASKS * ROUNDS {
                let mut request = runtime.block_on(server.start_recv()).unwrap();
                runtime.spawn(async move {
                    let (header, room) = (request.header().to_vec(), vec![0; request.body_len()]);
                    let body = request.recv_body(room).await.buffer;
                    request.reply_with(&header, body).detach();
                });
            }
            job.meet();
        },
    );
}

#[test]
fn receives_that_time_out_lose_nothing() {
    const COUNT: usize = 30;
    sharing(
        |endpoint, _| {
            driving(&endpoint).block_on(async {
                for number in 0..COUNT {
                    let finished = loop {
                        let receiving = endpoint.recv_vec(1, LONG);
                        if let Ok(finished) = tokio::time::timeout(Duration::from_millis(1), receiving).await
                        {
                            break finished;
                        }
                    };
                    assert_same(&finished.buffer.into_vec(), &pattern(number * 100, number));
                }
            });
        },
        |endpoint, job| {
            for number in 0..COUNT {
                std::thread::sleep(Duration::from_micros(100 * number as u64));
                endpoint.send(job.peer, 1, pattern(number * 100, number)).detach();
            }
        },
    );
}

#[test]
fn no_thread_spins_under_tokio() {
    sharing(
        |endpoint, job| {
            let runtime = driving(&endpoint);
            runtime.block_on(endpoint.recv_vec(0, 0)).result.unwrap();
            let waiting = runtime.spawn(endpoint.recv_vec(1, 0));
            assert_goes_idle();
            job.meet();
            runtime.block_on(waiting).unwrap().result.unwrap();
        },
        |endpoint, job| {
            endpoint.send(job.peer, 0, Buffer::default()).detach();
            job.meet();
            endpoint.send(job.peer, 1, Buffer::default()).detach();
        },
    );
}
