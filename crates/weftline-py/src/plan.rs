//! Plans: transfers between many buffers, prepared once.

use std::borrow::Cow;
use std::sync::Arc;
use std::task::Waker;

use pyo3::prelude::*;
use weftline::Transfer;
use weftline::device::Stream;
use weftline::raw::{Foreign, Location};

use crate::errors::invalid;
use crate::grant::Keys;
use crate::handle::{Endings, Handle, Signal, nothing};
use crate::indices;
use crate::operation::Answer;
use crate::page_numbers::PageNumbers;
use crate::parts::one_or_many;
use crate::region::Region;
use crate::site::Site;
use crate::starter::Submitted;
use crate::values::{Key, Peer};

type Object<'a, 'py> = &'a Bound<'py, PyAny>;

/// A transfer as its caller gave it. Whoever starts it spells out its pages.
struct Described(Transfer, Option<[PageNumbers; 2]>);

impl Described {
    fn into_transfer(self) -> Transfer {
        self.1.into_iter().fold(self.0, |transfer, [local, remote]| transfer.pages(local, remote))
    }
}

#[pyclass(frozen, module = "weftline")]
pub struct Plan {
    plan: weftline::Plan,
    /// It keeps them open.
    _regions: Vec<Py<Region>>,
    site: Site,
}

impl Plan {
    pub fn new(
        site: &Site,
        buffers: Object<'_, '_>,
        page_bytes: usize,
        pieces: Option<Object<'_, '_>>,
    ) -> PyResult<Self> {
        let (py, endpoint, rows) =
            (buffers.py(), site.endpoint()?, pieces.map(indices::plan_rows).transpose()?);
        if rows.is_none() && page_bytes == 0 {
            return Err(invalid("a plan needs page_bytes, pieces or both"));
        }
        let regions = one_or_many(buffers, |buffer| match buffer.cast::<Region>() {
            Ok(region) => Ok(region.clone().unbind()),
            Err(_) => Py::new(py, Region::register(site, buffer, "")?),
        })?;
        let keys = Vec::from_iter(regions.iter().map(|region| region.get().key));
        let plan = py.detach(|| match rows {
            Some(rows) => endpoint.plan(&keys, rows, page_bytes),
            None => endpoint.paged_plan(&keys, page_bytes),
        });
        site.opened().starter.launch();
        Ok(Self { plan: site.check(plan)?, _regions: regions, site: site.clone() })
    }

    fn describe(
        &self,
        direction: fn(&weftline::Plan, weftline::Peer, &[weftline::Key]) -> Transfer,
        (peer, keys): (&Peer, Object<'_, '_>),
        pages: [Option<Object<'_, '_>>; 2],
        notify: Option<u64>,
        stream: usize,
    ) -> PyResult<Described> {
        let keys = match keys.cast_exact::<Keys>() {
            Ok(keys) => Cow::Borrowed(&*keys.get().0),
            Err(_) => one_or_many(keys, |key| Ok(key.cast::<Key>()?.get().0))?.into(),
        };
        // SAFETY: the program says that it is a stream of the buffers' GPU. Null is the default one.
        let stream = unsafe { Stream::from_raw(stream as *mut _) };
        let transfer = direction(&self.plan, self.site.own(peer)?, &keys).after(stream);
        let pages = match pages {
            [Some(local), Some(remote)] => Some([indices::pages(local)?, indices::pages(remote)?]),
            [None, None] => None,
            _ => return Err(invalid("local and remote page numbers come together")),
        };
        Ok(Described(notify.into_iter().fold(transfer, Transfer::notify), pages))
    }

    fn run(this: &Bound<'_, Self>, described: Described, timeout: Option<f64>) -> Answer {
        let ((site, pace), plan) = (this.get().site.pace(timeout)?, this.clone().unbind());
        pace.run(this.py(), async move {
            let _kept = plan;
            nothing(
                &site,
                pace.finish(site.opened(), site.shared().transfer(described.into_transfer())).await?,
            )
        })
    }

    fn start(this: &Bound<'_, Self>, described: Described, endings: Endings<Submitted>) -> PyResult<Handle> {
        let (site, signal) = (&this.get().site, Arc::<Signal>::default());
        site.endpoint()?;
        let (plan, waker) = (this.clone().unbind(), Waker::from(signal.clone()));
        let submitted = site.opened().starter.submit(move || {
            let endpoint = plan.get().site.shared().clone();
            // SAFETY: it has no bytes.
            let kept =
                unsafe { Foreign::gathered(&endpoint, &[], (Location::Host, None), Some(Box::new(plan))) };
            let pending = endpoint.transfer_keeping(described.into_transfer(), kept.into(), Some(&waker));
            if pending.is_over() {
                waker.wake();
            }
            pending
        });
        Ok(Handle::watched(site, signal, submitted, endings, nothing))
    }
}

#[pymethods]
impl Plan {
    #[pyo3(signature = (to, keys, local=None, remote=None, *, notify=None, stream=0, timeout=None))]
    fn put(
        this: &Bound<'_, Self>,
        to: &Peer,
        keys: &Bound<'_, PyAny>,
        local: Option<&Bound<'_, PyAny>>,
        remote: Option<&Bound<'_, PyAny>>,
        notify: Option<u64>,
        stream: usize,
        timeout: Option<f64>,
    ) -> Answer {
        Self::run(
            this,
            this.get().describe(weftline::Plan::put, (to, keys), [local, remote], notify, stream)?,
            timeout,
        )
    }

    #[pyo3(signature = (source, keys, local=None, remote=None, *, stream=0, timeout=None))]
    fn get(
        this: &Bound<'_, Self>,
        source: &Peer,
        keys: &Bound<'_, PyAny>,
        local: Option<&Bound<'_, PyAny>>,
        remote: Option<&Bound<'_, PyAny>>,
        stream: usize,
        timeout: Option<f64>,
    ) -> Answer {
        Self::run(
            this,
            this.get().describe(weftline::Plan::get, (source, keys), [local, remote], None, stream)?,
            timeout,
        )
    }

    #[pyo3(signature = (to, keys, local=None, remote=None, *, notify=None, stream=0))]
    fn iput(
        this: &Bound<'_, Self>,
        to: &Peer,
        keys: &Bound<'_, PyAny>,
        local: Option<&Bound<'_, PyAny>>,
        remote: Option<&Bound<'_, PyAny>>,
        notify: Option<u64>,
        stream: usize,
    ) -> PyResult<Handle> {
        Self::start(
            this,
            this.get().describe(weftline::Plan::put, (to, keys), [local, remote], notify, stream)?,
            Endings::PLANNED_PUT,
        )
    }

    #[pyo3(signature = (source, keys, local=None, remote=None, *, stream=0))]
    fn iget(
        this: &Bound<'_, Self>,
        source: &Peer,
        keys: &Bound<'_, PyAny>,
        local: Option<&Bound<'_, PyAny>>,
        remote: Option<&Bound<'_, PyAny>>,
        stream: usize,
    ) -> PyResult<Handle> {
        Self::start(
            this,
            this.get().describe(weftline::Plan::get, (source, keys), [local, remote], None, stream)?,
            Endings::PLANNED_GET,
        )
    }
}
