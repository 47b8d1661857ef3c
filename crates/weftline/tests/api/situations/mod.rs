//! Situations that have tripped other libraries' users. Each is handled with no setting.

mod containers;
mod crowds;
mod load;
mod networks;
mod processes;
mod protection;
mod puppet;
mod strangers;
