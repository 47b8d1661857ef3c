// The yardstick's calls on TLS 1.3 over a plain socket, through OpenSSL, with the cipher that Weftline uses. It gets
// every help that a careful program would give it: both ends spin, and one system call moves many records.
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <openssl/ssl.h>

#include "calls.h"

enum { BUFFER_BYTES = 256 << 10, KEY_BYTES = 32 };

static SSL *tls;

// A fixed key takes the place of a certificate, since only the records are timed.
static unsigned server_key(SSL *ssl, const char *name, unsigned char *key, unsigned room) {
    memset(key, 1, KEY_BYTES);
    return KEY_BYTES;
}

static unsigned client_key(SSL *ssl, const char *hint, char *name, unsigned name_room, unsigned char *key, unsigned room) {
    snprintf(name, name_room, "yardstick");
    return server_key(ssl, name, key, room);
}

static int connect_ranks(const char *folder) {
    struct sockaddr_in own = {.sin_family = AF_INET}, other;
    socklen_t len = sizeof own;
    require(inet_pton(AF_INET, getenv("YARDSTICK_IP"), &own.sin_addr) == 1, "YARDSTICK_IP is no address");
    int end = socket(AF_INET, SOCK_STREAM, 0), yes = 1;
    require(!bind(end, (struct sockaddr *)&own, len) && !getsockname(end, (struct sockaddr *)&own, &len), "cannot bind");
    require(rank == 0 || !listen(end, 1), "cannot listen");
    meet(folder, &own, sizeof own, &other, sizeof other);
    if (rank == 0) require(!connect(end, (struct sockaddr *)&other, len), "cannot connect");
    else end = accept(end, NULL, NULL);
    require(!setsockopt(end, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes), "cannot set TCP_NODELAY");
    // As Weftline does in place of BBR, so that the row compares the encryption.
    char name[16] = "";
    len = sizeof name;
    if (!getsockopt(end, IPPROTO_TCP, TCP_CONGESTION, name, &len) && !strncmp(name, "bbr", 3))
        require(!setsockopt(end, IPPROTO_TCP, TCP_CONGESTION, "reno", 4), "cannot choose Reno");
    return end;
}

static void join(const char *folder, int shared) {
    int end = connect_ranks(folder);
    SSL_CTX *context = SSL_CTX_new(TLS_method());
    SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
    require(SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256"), "no such cipher");
    SSL_CTX_set_psk_client_callback(context, client_key);
    SSL_CTX_set_psk_server_callback(context, server_key);
    SSL_CTX_set_read_ahead(context, 1);
    SSL_CTX_set_default_read_buffer_len(context, BUFFER_BYTES);
    tls = SSL_new(context);
    BIO *out = BIO_new(BIO_f_buffer());
    BIO_set_write_buffer_size(out, BUFFER_BYTES);
    SSL_set_bio(tls, BIO_new_socket(end, BIO_NOCLOSE), BIO_push(out, BIO_new_socket(end, BIO_NOCLOSE)));
    require((rank == 0 ? SSL_connect(tls) : SSL_accept(tls)) == 1, "the handshake failed");
    require(!fcntl(end, F_SETFL, O_NONBLOCK), "cannot set O_NONBLOCK");
}

static void leave(void) {}

// An empty message travels as one byte.
static inline void post_send(int slot, int peer, int tag, const void *bytes, int size) {
    while (SSL_write(tls, size ? bytes : "", size ? size : 1) <= 0) require(SSL_want_write(tls), "a write failed");
}

static inline void post_receive(int slot, int peer, int tag, void *room, int size) {
    char spare;
    if (size == 0) room = &spare, size = 1;
    for (int done = 0, read; done < size; done += read > 0 ? read : 0) {
        read = SSL_read(tls, (char *)room + done, size - done);
        require(read > 0 || SSL_want_read(tls), "a read failed");
    }
}

static inline void wait_for_all(int count) {
    while (BIO_flush(SSL_get_wbio(tls)) <= 0) require(BIO_should_retry(SSL_get_wbio(tls)), "a flush failed");
}

static inline void send_to(int peer, int tag, const void *bytes, int size) {
    post_send(0, peer, tag, bytes, size);
    wait_for_all(1);
}

static inline void receive_from(int peer, int tag, void *room, int size) { post_receive(0, peer, tag, room, size); }
