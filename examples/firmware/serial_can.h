/*
 * These boards have no CAN controller, so frames go over the UART, and run.py puts them on the bus.
 *
 * A record is a byte for its length, and then a frame's id in four bytes and its data. A record with the id
 * FFFFFFFF holds a line of text.
 */
#ifndef SERIAL_CAN_H
#define SERIAL_CAN_H

#include "secoc.h"

bool serial_can_write(void *context, const secoc_frame *frame);

/* It waits only for the rest of a frame that has begun. The data is valid until the next call. */
bool serial_can_read(secoc_frame *frame);

void serial_can_print(const char *what, const char *about);

#endif
