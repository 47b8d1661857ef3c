/* Connectors and listeners. */
#include "double.h"

typedef struct Connector {
    Object object;
    enum { UNUSED, BOUND, CALLING, ANSWERED, AWAITED, CALLED, ACCEPTING, JOINED, OVER } state;
    Pending *step, *disconnection;
    Wire *wire;
    Pair *pair;
} Connector;

typedef struct Listener {
    Object object;
    SOCKET socket;
    bool is_listening;
    Pending *request;
    Connector *connector;
    Wire *callers;
} Listener;

static HRESULT bind_connector(Connector *connector, const struct sockaddr *address, ULONG len) {
    ENTER_PRESENT(connector, CONNECTOR);
    REQUIRE(connector->state == UNUSED, "a connector is bound once, before it is used");
    REQUIRE(card_at(address, len) == connector->object.card, "a connector is bound to an address of its adapter");
    connector->state = BOUND;
    return ND_SUCCESS;
}

/* Gives a connector its pair, and sends the peer its limits. */
static void offer(Connector *connector, Pair *pair, UINT32 kind, ULONG inbound, ULONG outbound, const void *data, ULONG len) {
    Limits *limits = &connector->object.card->limits;
    checked(pair, PAIR);
    REQUIRE(pair->state == FRESH && pair->object.adapter == connector->object.adapter, "the pair is new, and of this adapter");
    REQUIRE(len <= (kind == CALL ? limits->caller_bytes : limits->callee_bytes), "private data is within the limit");
    connector->pair = connector->wire->pair = hold(pair);
    pair->wire = connector->wire, pair->state = CONNECTING, pair->must_listen = kind == ACCEPTED;
    Message *message = put_on(pair->wire, new_message(kind, data, len));
    message->head.token = pair->served_limit = min(inbound, limits->inbound_reads);
    message->head.wanted = pair->read_limit = min(outbound, limits->outbound_reads);
}

static HRESULT connect_pair(Connector *connector, Pair *pair, const struct sockaddr *to, ULONG to_len, ULONG inbound,
                            ULONG outbound, const void *data, ULONG len, OVERLAPPED *overlapped) {
    ENTER_PRESENT(connector, CONNECTOR);
    REQUIRE(connector->state == BOUND, "Bind comes before Connect");
    SOCKET fresh = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(fresh, to, (int)to_len)) return closesocket(fresh), ND_CONNECTION_REFUSED;
    connector->wire = open_wire(fresh, connector->object.card);
    connector->wire->connector = connector, connector->state = CALLING;
    offer(connector, pair, CALL, inbound, outbound, data, len);
    return begin(connector, overlapped, &connector->step);
}

static void join(void *pointer) {
    Connector *connector = pointer;
    connector->state = JOINED;
    if (connector->pair->state == CONNECTING) connector->pair->state = CONNECTED;
}

static HRESULT complete_connection(Connector *connector, OVERLAPPED *overlapped) {
    ENTER_PRESENT(connector, CONNECTOR);
    REQUIRE(connector->state == ANSWERED, "CompleteConnect follows a Connect that has succeeded");
    put_on(connector->wire, new_message(READY, "", 0));
    return succeed(connector, overlapped, join);
}

static HRESULT accept_pair(Connector *connector, Pair *pair, ULONG inbound, ULONG outbound, const void *data, ULONG len,
                           OVERLAPPED *overlapped) {
    ENTER_PRESENT(connector, CONNECTOR);
    REQUIRE(connector->state == CALLED, "Accept follows a GetConnectionRequest that has succeeded");
    if (connector->wire->has_ended) return ND_CONNECTION_ABORTED;
    Message *call = connector->wire->call;
    offer(connector, pair, ACCEPTED, min(inbound, call->head.wanted), min(outbound, call->head.token), data, len);
    connector->state = ACCEPTING;
    begin(connector, overlapped, &connector->step);
    connector->step->finish = join;
    return ND_PENDING;
}

static HRESULT reject(Connector *connector, const void *data, ULONG len) {
    ENTER_PRESENT(connector, CONNECTOR);
    REQUIRE(connector->state == CALLED || connector->state == ANSWERED, "only a request is rejected");
    put_on(connector->wire, new_message(REJECTED, data, len));
    connector->state = OVER;
    return ND_SUCCESS;
}

/* As on InfiniBand, it is padded. */
static HRESULT private_data(Connector *connector, char *data, ULONG *len) {
    ENTER(connector, CONNECTOR);
    REQUIRE(connector->state == CALLED, "the double keeps only a caller's private data, until Accept");
    Message *call = connector->wire->call;
    ULONG room = *len;
    *len = connector->object.card->limits.caller_bytes;
    memset(data, 0, min(room, *len));
    memcpy(data, call->bytes, min(room, call->head.len));
    return room < *len ? ND_BUFFER_OVERFLOW : ND_SUCCESS;
}

static HRESULT notify_disconnection(Connector *connector, OVERLAPPED *overlapped) {
    ENTER(connector, CONNECTOR);
    REQUIRE(connector->state == JOINED, "NotifyDisconnect is for a connection that was made");
    if (connector->wire->has_ended) return succeed(connector, overlapped, NULL);
    return begin(connector, overlapped, &connector->disconnection);
}

static void destroy_connector(void *pointer) {
    Connector *connector = pointer;
    if (connector->pair) fail_pair(connector->pair, ND_CANCELED), connector->pair->wire = NULL;
    if (connector->wire) close_wire(connector->wire), connector->wire->connector = NULL, connector->wire->pair = NULL;
    unhold(connector->pair);
}

HRESULT create_connector(Object *adapter, const GUID *id, HANDLE file, void **made) {
    static void *const table[] = {
        OVERLAPPED_METHODS, bind_connector, connect_pair, complete_connection, accept_pair, reject, unused_method,
        private_data, unused_method, unused_method, notify_disconnection, unused_method,
    };
    ENTER_PRESENT(adapter, ADAPTER);
    check_creation(adapter, id, 0x7dd615c4, &file);
    *made = create(sizeof(Connector), CONNECTOR, table, adapter, destroy_connector);
    return ND_SUCCESS;
}

static void hand_over(Listener *listener) {
    Wire *wire = listener->callers;
    if (!wire || !listener->request) return;
    Connector *connector = checked(listener->connector, CONNECTOR);
    listener->callers = wire->next_caller;
    connector->wire = wire, wire->connector = connector, connector->state = CALLED;
    end(listener->request, ND_SUCCESS);
}

void take_news(Wire *wire, Message *message) {
    Connector *connector = wire->connector;
    if (message && message->head.kind == CALL) {
        wire->call = new_message(CALL, message->bytes, message->head.len);
        wire->call->head = message->head;
        if (wire->listener->object.references == 0 || is_removed(wire->listener)) return close_wire(wire);
        wire->next_caller = wire->listener->callers, wire->listener->callers = wire;
        return hand_over(wire->listener);
    }
    if (!connector) return;
    if (!message || message->head.kind == REJECTED) {
        end(connector->step, connector->state == CALLING ? ND_CONNECTION_REFUSED : ND_CONNECTION_ABORTED);
        end(connector->disconnection, ND_SUCCESS);
        return;
    }
    if (message->head.kind == ACCEPTED) {
        connector->pair->read_limit = min(connector->pair->read_limit, message->head.token);
        connector->state = ANSWERED;
    }
    end(connector->step, ND_SUCCESS);
}

static HRESULT bind_listener(Listener *listener, const struct sockaddr *address, ULONG len) {
    ENTER_PRESENT(listener, LISTENER);
    REQUIRE(card_at(address, len) == listener->object.card, "a listener is bound to an address of its adapter");
    return bind(listener->socket, address, (int)len) ? ND_INVALID_ADDRESS : ND_SUCCESS;
}

static DWORD WINAPI take_calls(void *pointer) {
    Listener *listener = pointer;
    for (;;) {
        SOCKET fresh = accept(listener->socket, NULL, NULL);
        EnterCriticalSection(&lock);
        bool is_open = listener->object.references > 0 && fresh != INVALID_SOCKET;
        if (is_open) open_wire(fresh, listener->object.card)->listener = listener;
        LeaveCriticalSection(&lock);
        if (!is_open) return closesocket(fresh), closesocket(listener->socket), 0;
    }
}

static HRESULT start_listening(Listener *listener, ULONG backlog) {
    ENTER(listener, LISTENER);
    REQUIRE(!listen(listener->socket, backlog ? (int)backlog : SOMAXCONN), "Bind comes before Listen");
    listener->is_listening = true;
    start_thread(take_calls, listener);
    return ND_SUCCESS;
}

static HRESULT listener_address(Listener *listener, struct sockaddr *address, ULONG *len) {
    ENTER(listener, LISTENER);
    REQUIRE(listener->is_listening, "a listener has an address once it listens");
    return getsockname(listener->socket, address, (int *)len) ? ND_BUFFER_OVERFLOW : ND_SUCCESS;
}

static HRESULT await_call(Listener *listener, Connector *connector, OVERLAPPED *overlapped) {
    ENTER_PRESENT(listener, LISTENER);
    checked(connector, CONNECTOR);
    REQUIRE(listener->is_listening && connector->state == UNUSED, "a listener listens, and is given a new connector");
    listener->connector = connector, connector->state = AWAITED;
    begin(listener, overlapped, &listener->request);
    hand_over(listener);
    return ND_PENDING;
}

static void destroy_listener(void *pointer) {
    Listener *listener = pointer;
    for (Wire *wire = listener->callers; wire; wire = wire->next_caller) close_wire(wire);
    if (!listener->is_listening) return (void)closesocket(listener->socket);
    /* A last call wakes its thread, which closes the socket. */
    struct sockaddr own;
    SOCKET knock = socket(AF_INET, SOCK_STREAM, 0);
    if (!getsockname(listener->socket, &own, &(int){sizeof own})) connect(knock, &own, sizeof own);
    closesocket(knock);
}

HRESULT create_listener(Object *adapter, const GUID *id, HANDLE file, void **made) {
    static void *const table[] = {OVERLAPPED_METHODS, bind_listener, start_listening, listener_address, await_call};
    ENTER_PRESENT(adapter, ADAPTER);
    check_creation(adapter, id, 0x65d23d83, &file);
    Listener *listener = *made = create(sizeof *listener, LISTENER, table, adapter, destroy_listener);
    listener->socket = socket(AF_INET, SOCK_STREAM, 0);
    return ND_SUCCESS;
}
