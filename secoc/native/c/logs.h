/*
 * Readers of the usual records of a log. Each returns where the next record begins, or NULL to leave this one
 * to Python, which reads many more forms and explains what it cannot read.
 */
#ifndef SECOC_LOGS_H
#define SECOC_LOGS_H

#include "pump.h"

#define NO_DIGIT 0xFFU

typedef struct {
    double began_s;     /* which is added to each time */
    bool has_hex_names; /* a message's name could pass for an id */
} LogForm;

typedef struct {
    double timestamp;
    const char *channel;
    size_t channel_length;
    char numbered[8]; /* the channel's name, where a log gives only a number */
    char direction;   /* 0 if the record has none */
    Frame frame;
} LogLine;

typedef const char *LogReader(const char *text, const char *end, const LogForm *form, LogLine *line);

LogReader candump_read, asc_read, blf_read;

/* log_fields.c. The text must end in a line feed, past which none of them runs. */
uint32_t hex_digit(char letter);
const char *read_decimal(const char *text, uint64_t *number);
const char *read_seconds(const char *text, double *seconds);
bool set_offset(LogLine *line, const LogForm *form, double offset_s);
bool set_channel(LogLine *line, uint64_t number);

#endif
