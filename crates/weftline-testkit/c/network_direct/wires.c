/* What stands for the adapter and the fabric: a socket for each connection, and a thread for each direction. */
#include "double.h"

Wire *wires;

void start_thread(LPTHREAD_START_ROUTINE run, void *argument) {
    CloseHandle(CreateThread(NULL, 1 << 16, run, argument, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL));
}

Message *new_message(UINT32 kind, const void *bytes, ULONG len) {
    Message *message = malloc(sizeof *message + len);
    *message = (Message){.head = {kind, len}};
    if (len) memcpy(message->bytes, bytes, len);
    return message;
}

Message *put_on(Wire *wire, Message *message) {
    *(wire->first ? &wire->last->next : &wire->first) = message;
    WakeAllConditionVariable(&wire->changed);
    return wire->last = message;
}

void close_wire(Wire *wire) {
    wire->is_closing = true;
    WakeAllConditionVariable(&wire->changed);
}

/* The lock is held. */
static DWORD end_thread(Wire *wire) {
    if (--wire->threads == 0) closesocket(wire->socket);
    LeaveCriticalSection(&lock);
    return 0;
}

static DWORD WINAPI transmit(void *pointer) {
    Wire *wire = pointer;
    EnterCriticalSection(&lock);
    for (;;) {
        Message *message = wire->card->is_silent ? NULL : wire->first;
        if (message) wire->first = message->next;
        else if (wire->pair && !wire->card->is_silent) message = next_request(wire->pair);
        if (message) {
            LeaveCriticalSection(&lock);
            char *next = (char *)&message->head, *end = message->bytes + message->head.len;
            for (int sent; next < end && (sent = send(wire->socket, next, (int)(end - next), 0)) > 0;) next += sent;
            free(message);
            EnterCriticalSection(&lock);
        } else if (wire->is_closing && !wire->card->is_silent) {
            shutdown(wire->socket, SD_SEND);
            return end_thread(wire);
        } else {
            SleepConditionVariableCS(&wire->changed, &lock, INFINITE);
        }
    }
}

static bool read_all(Wire *wire, void *bytes, ULONG len) {
    for (int got; len > 0; len -= got, bytes = (char *)bytes + got)
        if ((got = recv(wire->socket, bytes, (int)len, 0)) <= 0) return false;
    return true;
}

static DWORD WINAPI receive(void *pointer) {
    Wire *wire = pointer;
    for (int reads = 0;;) {
        Message start;
        bool has_come = read_all(wire, &start.head, sizeof start.head);
        Message *message = malloc(sizeof start + (has_come ? start.head.len : 0));
        message->head = start.head;
        has_come = has_come && read_all(wire, message->bytes, start.head.len);
        /* The first answer is slow, so that sends overtake it. */
        if (has_come && start.head.kind == READ && reads++ == 0) Sleep(10);
        EnterCriticalSection(&lock);
        while (wire->card->is_silent) SleepConditionVariableCS(&wire->changed, &lock, INFINITE);
        if (!has_come) {
            free(message);
            wire->has_ended = true;
            take_news(wire, NULL);
            WakeAllConditionVariable(&wire->changed);
            return end_thread(wire);
        }
        if (message->head.kind < SEND) take_news(wire, message);
        else if (wire->pair && wire->pair->state != FAILED) take_traffic(wire->pair, message);
        LeaveCriticalSection(&lock);
        free(message);
    }
}

Wire *open_wire(SOCKET socket, Card *card) {
    Wire *wire = malloc(sizeof *wire);
    *wire = (Wire){wires, .socket = socket, .card = card, .threads = 2};
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, (const char *)&(BOOL){TRUE}, sizeof(BOOL));
    start_thread(transmit, wire);
    start_thread(receive, wire);
    return wires = wire;
}
