// An event loop of the program's own keeps several receives posted, and sleeps in poll().
#include <poll.h>
#include <weftline.h>

#include <array>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <thread>

namespace {

constexpr uint64_t kNumbers = 1000, kTag = 1;

void check(weftline_status status) {
    if (status != WEFTLINE_OK) throw std::runtime_error(weftline_last_error());
}

auto open_endpoint() {
    weftline_endpoint *endpoint;
    check(weftline_open(nullptr, &endpoint));
    return std::unique_ptr<weftline_endpoint, decltype(&weftline_close)>(endpoint, weftline_close);
}

void send_numbers(weftline_address to) {
    auto endpoint = open_endpoint();
    weftline_peer peer;
    check(weftline_peer_at(endpoint.get(), &to, &peer));
    for (uint64_t number = 1; number <= kNumbers; number++) {
        check(weftline_send(endpoint.get(), peer, kTag, &number, sizeof number, nullptr));
    }
}

}  // namespace

int main() {
    // It outlives the endpoint, whose close ends the receives that are still posted.
    std::array<uint64_t, 8> slots{};
    auto endpoint = open_endpoint();
    auto post = [&](uint64_t slot) {
        weftline_options options = WEFTLINE_OPTIONS_INIT;
        options.flags = WEFTLINE_ASYNC;
        options.context = slot;
        check(weftline_recv(endpoint.get(), WEFTLINE_ANY_PEER, kTag, &slots[slot], 8, &options, nullptr));
    };
    for (uint64_t slot = 0; slot < slots.size(); slot++) post(slot);

    weftline_address address;
    check(weftline_own_address(endpoint.get(), &address));
    std::thread sender(send_numbers, address);

    pollfd watched{-1, POLLIN, 0};
    check(weftline_descriptor(endpoint.get(), &watched.fd));
    uint64_t count = 0, sum = 0;
    while (count < kNumbers) {
        if (weftline_arm(endpoint.get())) poll(&watched, 1, -1);
        weftline_completion done;
        while (weftline_wait(endpoint.get(), 0, &done) == WEFTLINE_OK) {
            check(done.status);
            sum += slots[done.context];
            count++;
            post(done.context);
        }
    }
    sender.join();
    std::cout << "the sum of " << count << " numbers is " << sum << '\n';
    return sum != kNumbers * (kNumbers + 1) / 2;
}
