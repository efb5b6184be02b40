/* Frames as can-utils writes them. */
#ifndef SECOC_FRAME_TEXT_H
#define SECOC_FRAME_TEXT_H

#include "secoc.h"

#define FRAME_TEXT_MAX_BYTES 65535U

/* Read ID#DATA or ID##FLAGSDATA into a frame whose data is `data`. Returns NULL, or what is wrong. */
const char *frame_text_parse(const char *text, secoc_frame *frame, uint8_t *data);

/* Print one line as `candump -L` does. */
void frame_text_print(const char *channel, const secoc_frame *frame);

#endif
