/* Read the store where it lies in flash. A bank counts only if its seal, which is written last, is whole. */
#include "node.h"

#define MAGIC 0x53454B53U /* "SEKS" */
#define FORMAT 1U

/* CRC-32 as in zlib, four bits at a time. */
static uint32_t crc_of(uint32_t start, const uint8_t *data, uint32_t size)
{
    static const uint32_t table[16] = {0x00000000U, 0x1DB71064U, 0x3B6E20C8U, 0x26D930ACU,
                                       0x76DC4190U, 0x6B6B51F4U, 0x4DB26158U, 0x5005713CU,
                                       0xEDB88320U, 0xF00F9344U, 0xD6D6A3E8U, 0xCB61B38CU,
                                       0x9B64C2B0U, 0x86D3D2D4U, 0xA00AE278U, 0xBDBDF21CU};
    uint32_t crc = ~start;
    for (uint32_t at = 0U; at < size; at++) {
        crc ^= data[at];
        crc = (crc >> 4U) ^ table[crc & 0xFU];
        crc = (crc >> 4U) ^ table[crc & 0xFU];
    }
    return ~crc;
}

uint32_t secoc_store_rows(const uint8_t *bank)
{
    return secoc_read(&bank[SECOC_SEAL_ROWS], 2U);
}

/* Of a seal, and of the rows that it seals in that bank. */
uint32_t secoc_store_crc(const uint8_t *seal, const uint8_t *bank)
{
    uint32_t size = (secoc_store_rows(seal) - 1U) * SECOC_ROW_BYTES;
    return crc_of(crc_of(0U, seal, SECOC_SEAL_CRC), &bank[SECOC_ROW_BYTES], size);
}

static bool is_whole(const uint8_t *bank, uint32_t bank_bytes)
{
    if (bank_bytes < SECOC_ROW_BYTES) {
        return false;
    }
    uint32_t rows = secoc_store_rows(bank);
    return (secoc_read(bank, 4U) == MAGIC) && (secoc_read(&bank[SECOC_SEAL_FORMAT], 2U) == FORMAT) &&
           (rows >= SECOC_FIRST_KEY_ROW) && (rows <= (bank_bytes / SECOC_ROW_BYTES)) &&
           (secoc_read(&bank[SECOC_SEAL_CRC], 4U) == secoc_store_crc(bank, bank));
}

/* Flash erases to ones or to zeros. */
static bool is_blank(const uint8_t *bank, uint32_t bank_bytes)
{
    return secoc_equal(bank, &bank[1], bank_bytes - 1U);
}

secoc_result secoc_store_open(secoc_node *node)
{
    const secoc_port *port = node->port;
    bool whole[2] = {is_whole(port->banks[0], port->bank_bytes), is_whole(port->banks[1], port->bank_bytes)};
    uint32_t newest = whole[1] ? 1U : 0U;
    if (!whole[newest]) {
        return SECOC_NO_STORE;
    }
    if (whole[0] && whole[1]) {
        uint32_t first = secoc_read(&port->banks[0][SECOC_SEAL_SEQUENCE], 4U);
        newest = (first > secoc_read(&port->banks[1][SECOC_SEAL_SEQUENCE], 4U)) ? 0U : 1U;
    }
    if (!secoc_equal(&port->banks[newest][SECOC_DEVICE_NODE], node->tables->code, SECOC_NAME_BYTES)) {
        return SECOC_WRONG_STORE;
    }
    /* If power failed during a change, the other bank may still hold keys that were dropped. */
    if (SECOC_WITH_JOINING && !is_blank(port->banks[1U - newest], port->bank_bytes) &&
        !port->erase(port->context, 1U - newest)) {
        secoc_report(node, SECOC_EVENT_STORE_FAILED, 0U);
    }
    node->store = port->banks[newest];
    return SECOC_OK;
}

/* Below 0, 0 or above 0, as the first sorts before, with or after the other. */
int32_t secoc_subject_order(const uint8_t *one, const uint8_t *other)
{
    uint32_t at = 0U;
    while ((at < (SECOC_SUBJECT_BYTES - 1U)) && (one[at] == other[at])) {
        at++;
    }
    return (int32_t)one[at] - (int32_t)other[at];
}

/* A subject's first or second key, wrapped; NULL if it has none. */
const uint8_t *secoc_store_key(const secoc_node *node, const uint8_t *subject, uint32_t which)
{
    uint32_t low = SECOC_FIRST_KEY_ROW;
    uint32_t high = node->barred ? 0U : secoc_store_rows(node->store);
    while (low < high) {
        uint32_t middle = (low + high) / 2U;
        const uint8_t *row = &node->store[middle * SECOC_ROW_BYTES];
        int32_t order = secoc_subject_order(row, subject);
        if (order == 0) {
            const uint8_t *key = &row[secoc_key_offset(which)];
            return (secoc_read(key, SECOC_KEY_ID_BYTES) != 0U) ? &key[SECOC_KEY_ID_BYTES] : NULL;
        }
        if (order < 0) {
            low = middle + 1U;
        } else {
            high = middle;
        }
    }
    return NULL;
}

/* One half of the device key; NULL if an HSM holds it. */
const uint8_t *secoc_store_device_key(const secoc_node *node, uint32_t offset)
{
    return (node->store[SECOC_DEVICE_HAS_KEY] != 0U) ? &node->store[offset] : NULL;
}
