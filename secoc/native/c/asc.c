/* Read a data frame's line of Vector's ASC, in hex and with absolute times. `formats/asc.py` is the
 * reference. */
#include "logs.h"

#include <string.h>

#define LONGEST_LINE 1000
#define MOST_DIGITS 8
#define REMOTE_BIT 0x10U
#define FD_BIT 0x1000U

/* Cells are parted by spaces. Once one has not been as expected, `text` is NULL and all else does nothing. */
typedef struct {
    const char *text;
    const char *end; /* of the line */
} Cells;

static void finish_cell(Cells *cells, const char *stop)
{
    if (stop == NULL || stop == cells->text || (stop != cells->end && *stop != ' ')) {
        cells->text = NULL;
        return;
    }
    while (*stop == ' ') {
        stop++;
    }
    cells->text = stop;
}

static bool take_word(Cells *cells, const char *word)
{
    size_t length = strlen(word);
    bool matches = cells->text != NULL && (size_t)(cells->end - cells->text) > length &&
                   memcmp(cells->text, word, length) == 0 && cells->text[length] == ' ';
    if (matches) {
        finish_cell(cells, &cells->text[length]);
    }
    return matches;
}

static const char *read_digits(const char *text, uint32_t base, uint32_t *number)
{
    const char *start = text;
    for (*number = 0; hex_digit(*text) < base; text++) {
        *number = base * *number + hex_digit(*text);
    }
    return text != start && text - start <= MOST_DIGITS + (base == 10U) ? text : NULL;
}

static uint32_t take_number(Cells *cells, uint32_t base)
{
    uint32_t number = 0;
    if (cells->text != NULL) {
        finish_cell(cells, read_digits(cells->text, base, &number));
    }
    return number;
}

static void skip_name(Cells *cells)
{
    const char *stop = cells->text;
    while (stop != NULL && *stop > ' ' && *stop <= '~') {
        stop++;
    }
    finish_cell(cells, stop);
}

static const char *read_id(const char *text, uint32_t base, uint32_t *id)
{
    text = read_digits(text, base, id);
    if (text == NULL || *id > CAN_EFF_MASK) {
        return NULL;
    }
    *id |= *text == 'x' ? CAN_EFF_FLAG : 0U;
    return *text == 'x' ? text + 1 : text;
}

/* What begins with a letter may be a message's name, and then the line usually ends in its id. */
static uint32_t take_id(Cells *cells, const LogForm *form)
{
    static const char label[] = " ID = ";
    uint32_t id = 0;
    if (cells->text == NULL) {
        return 0;
    }
    size_t rest = (size_t)(cells->end - cells->text);
    bool may_be_name = hex_digit(*cells->text) >= 10U;
    if (may_be_name && memchr(cells->text, '=', rest) != NULL) {
        const char *found = memmem(cells->text, rest, label, strlen(label));
        Cells last = {found != NULL ? found + strlen(label) : NULL, cells->end};
        finish_cell(&last, found != NULL ? read_id(last.text, 10U, &id) : NULL);
        skip_name(cells);
        cells->text = last.text != NULL ? cells->text : NULL;
    } else {
        finish_cell(cells, may_be_name && form->has_hex_names ? NULL : read_id(cells->text, 16U, &id));
    }
    return id;
}

static void take_direction(Cells *cells, LogLine *line)
{
    line->direction = take_word(cells, "Tx") ? 'T' : 0;
    if (line->direction == 0 && !take_word(cells, "Rx")) {
        cells->text = NULL;
    }
}

static void take_data(Cells *cells, Frame *frame, uint32_t length)
{
    if (length > CANFD_MAX_DLEN) {
        cells->text = NULL;
    }
    for (frame->len = 0; frame->len < length && cells->text != NULL; frame->len++) {
        const char *text = cells->text;
        bool is_byte = hex_digit(text[0]) != NO_DIGIT && hex_digit(text[1]) != NO_DIGIT;
        frame->data[frame->len] = is_byte ? (uint8_t)((hex_digit(text[0]) << 4U) | hex_digit(text[1])) : 0U;
        finish_cell(cells, is_byte ? text + 2 : NULL);
    }
}

static void take_classic(Cells *cells, const LogForm *form, LogLine *line)
{
    line->frame.can_id = take_id(cells, form);
    line->frame.flags = 0;
    take_direction(cells, line);
    if (!take_word(cells, "d")) {
        cells->text = NULL;
    }
    take_data(cells, &line->frame, secoc_min(take_number(cells, 16U), CAN_MAX_DLEN));
}

/* Classic frames are logged in this form too, and only the flags after the data tell. */
static void take_fd(Cells *cells, const LogForm *form, LogLine *line)
{
    take_direction(cells, line);
    line->frame.can_id = take_id(cells, form);
    if (cells->text != NULL && hex_digit(*cells->text) >= 10U) {
        skip_name(cells);
    }
    bool switched = take_word(cells, "1");
    bool is_known = switched || take_word(cells, "0");
    bool passive = take_word(cells, "1");
    if (!is_known || !(passive || take_word(cells, "0"))) {
        cells->text = NULL;
    }
    take_number(cells, 16U);
    take_data(cells, &line->frame, take_number(cells, 10U));
    take_number(cells, 10U);
    take_number(cells, 10U);
    uint32_t bits = take_number(cells, 16U);
    if ((bits & REMOTE_BIT) != 0) {
        cells->text = NULL;
    }
    bool is_fd = (bits & FD_BIT) != 0 || line->frame.len > CAN_MAX_DLEN || switched;
    line->frame.flags =
        (uint8_t)(is_fd ? FLAG_FD | (switched ? CANFD_BRS : 0U) | (passive ? CANFD_ESI : 0U) : 0U);
}

const char *asc_read(const char *text, const char *end, const LogForm *form, LogLine *line)
{
    const char *feed = memchr(text, '\n', (size_t)(end - text));
    if (feed == NULL || feed - text > LONGEST_LINE) {
        return NULL;
    }
    const char *carriage = memchr(text, '\r', (size_t)(feed - text));
    if (carriage != NULL && carriage + 1 != feed) {
        return NULL;
    }
    Cells cells = {text + strspn(text, " "), carriage != NULL ? carriage : feed};
    double offset_s = 0;
    finish_cell(&cells, read_seconds(cells.text, &offset_s));
    bool in_fd_form = take_word(&cells, "CANFD");
    uint32_t channel = take_number(&cells, 10U);
    (in_fd_form ? take_fd : take_classic)(&cells, form, line);
    bool is_usual = cells.text != NULL && frame_fits(&line->frame) && set_channel(line, channel);
    return is_usual && set_offset(line, form, offset_s) ? feed + 1 : NULL;
}
