-- docs/protocol.md specifies these frames. Lua's versions differ in their bit operators, so none is used.

local secoc = Proto("secoc", "secoc secured CAN")
secoc.prefs.bus = Pref.string("Bus", "", "The bus of a log that does not name its interfaces")

local EXTENDED = 0x80000000
local J1939_CONTROL, J1939_DATA, J1939_RTS, J1939_BAM = 0xEC, 0xEB, 0x10, 0x20
local TAG_BYTES = 16

local TIME_KINDS = {
  "Request head", "Request tail", "Waking request tail", "Awake", "Beacon head",
  "Beacon tail", "Retiring beacon tail", "Answer", "Sync", "Switching sync",
}
local ORDERS = { "WELCOME", "LIST", "REVOKE", "KEYS", "DIFFERENCES", "STOP" }
local SEGMENTS = { [0] = "Single frame", "First frame", "Consecutive frame", "Flow control" }

-- By version and type: the name, whether a tag ends it, and each field with its size. The rest is its body.
local KEY_MESSAGES = {
  {
    { "HELLO", false, { "nonce", 16 } },
    { "CHALLENGE", false, { "echo", 8 }, { "epoch", 8 }, { "cookie", 8 } },
    { "PROOF", true, { "nonce", 16 }, { "epoch", 8 }, { "cookie", 8 }, { "life", 8 }, { "files", 8 } },
    { "GRANT", true, { "wrapped", 24 }, { "wrapped", 24 } },
    { "REFUSAL", true, { "refusal", 1 } },
    { "KEYS", true },
    { "ACK", true, { "generation", 4 }, { "flags", 1 } },
    { "PROMPT", false },
    { "STOP", true, { "refusal", 1 } },
    { "ENROL", false, { "step", 1 } },
  },
  {
    { "HELLO", false, { "nonce", 16 } },
    { "CHALLENGE", false, { "echo", 8 }, { "epoch", 8 }, { "cookie", 8 } },
    {
      "PROOF", true, { "nonce", 16 }, { "epoch", 8 }, { "cookie", 8 }, { "life", 8 }, { "buffer", 2 },
      { "revocations", 4 }, { "head", 16 }, { "files", 4 },
    },
    [5] = { "REFUSAL", true, { "refusal", 1 } },
    [6] = { "PAGE", true, { "page", 4 }, { "generation", 4 }, { "order", 1 } },
    [7] = { "REPLY", true, { "page", 4 }, { "flags", 1 } },
    [8] = { "PROMPT", false },
    [9] = { "STRANGER", false, { "vehicle", 8 } },
    [11] = { "REPORT", true, { "sequence", 4 } },
    [12] = { "RECEIPT", false, { "tag", 5 } },
  },
}

local fields = {}
local function define(kind, names)
  for name, label in pairs(names) do
    fields[name] = ProtoField[kind]("secoc." .. name, label)
  end
end
define("string", {
  bus = "Bus", kind = "Kind of frame", message = "Message", node = "Node", algorithm = "Algorithm", mac = "MAC",
  link = "Message link", ["time.bus"] = "Time of", ["time.nonce"] = "Part of the nonce",
  ["time.run"] = "Part of the run", ["key.direction"] = "Direction", ["key.type"] = "Type",
})
define("bytes", {
  payload = "Payload", ["segment.data"] = "Data", ["key.nonce"] = "Nonce", ["key.echo"] = "Start of the nonce",
  ["key.epoch"] = "Epoch", ["key.cookie"] = "Cookie", ["key.life"] = "Life", ["key.files"] = "Version of the files",
  ["key.head"] = "Head of the chain", ["key.wrapped"] = "Wrapped key", ["key.vehicle"] = "Code of the vehicle",
  ["key.body"] = "Body", ["key.tag"] = "Tag",
})
define("uint32", {
  data_id = "Data id", length = "Length", period = "Period", period_bits = "Low bits of the period",
  trip = "Trip counter", reset = "Reset counter", generation_bits = "Low bits of the generation",
  ["time.floor"] = "Floor above the beacon's period", ["segment.length"] = "Length of the transfer",
  ["segment.number"] = "Sequence number", ["segment.status"] = "Flow status", ["segment.block"] = "Block size",
  ["segment.separation"] = "Separation time", ["key.version"] = "Protocol", ["key.buffer"] = "Buffer",
  ["key.revocations"] = "Revocations", ["key.page"] = "Page", ["key.generation"] = "Generation",
  ["key.flags"] = "Flags", ["key.refusal"] = "Reason", ["key.step"] = "Step", ["key.sequence"] = "Sequence number",
  ["report.bus"] = "Bus, among the node's", ["report.count"] = "Frames",
})
define("uint64", { freshness = "Freshness bits", counter = "Low bits of the counter" })
fields["time.kind"] = ProtoField.uint32("secoc.time.kind", "Time frame", base.DEC, TIME_KINDS)
fields["segment.kind"] = ProtoField.uint32("secoc.segment.kind", "Segment", base.DEC, SEGMENTS)
fields["key.order"] = ProtoField.uint32("secoc.key.order", "Order", base.DEC, ORDERS)
fields["report.id"] = ProtoField.uint32("secoc.report.id", "Id", base.HEX)
fields["report.reason"] = ProtoField.uint32("secoc.report.reason", "Reason", base.DEC, reasons)
secoc.fields = fields

local too_short = ProtoExpert.new("secoc.short", "Too short", expert.group.MALFORMED, expert.severity.WARN)
secoc.experts = { too_short }

local can_id, is_extended = Field.new("can.id"), Field.new("can.flags.xtd")
local interface = Field.new("frame.interface_name")

-- Fields that are counted in bits

local function covering(data, first, bits)
  local byte = math.floor(first / 8)
  return data(byte, math.ceil((first + bits) / 8) - byte), first % 8
end

local function read_bits(data, first, bits)
  local range, offset = covering(data, first, bits)
  return range:bitfield(offset, bits)
end

local function add_number(tree, name, data, first, bits)
  if bits > 0 then
    tree:add(fields[name], (covering(data, first, bits)), read_bits(data, first, bits))
  end
end

local function hex_of(data, first, bits)
  local digits = {}
  for at = first, first + bits - 1, 4 do
    local taken = math.min(4, first + bits - at)
    digits[#digits + 1] = string.format("%x", math.floor(read_bits(data, at, taken) * 2 ^ (4 - taken)))
  end
  return table.concat(digits)
end

local function add_hex(tree, name, data, first, bits)
  if bits > 0 then
    tree:add(fields[name], (covering(data, first, bits)), hex_of(data, first, bits))
  end
end

local function add_wide(tree, name, data, first, bits)
  if bits > 0 then
    local padding = -bits % 4
    local value = UInt64.fromhex(hex_of(data, first, math.min(bits, 64))):rshift(padding)
    tree:add(fields[name], (covering(data, first, bits)), value)
  end
end

local function has(tree, data, bytes)
  if data:len() < bytes then
    tree:add_proto_expert_info(too_short)
  end
  return data:len() >= bytes
end

-- Secured PDUs. Each function returns what the Info column is to say.

local function add_trailer(tree, data, entry, byte)
  if has(tree, data, byte + entry.trailer_bytes) then
    local first, flag_bits = 8 * byte, math.min(entry.flag_bits, entry.freshness_bits)
    add_wide(tree, "freshness", data, first, entry.freshness_bits)
    add_wide(tree, "counter", data, first, entry.freshness_bits - flag_bits)
    add_number(tree, "period_bits", data, first + entry.freshness_bits - flag_bits, flag_bits)
    add_hex(tree, "mac", data, first + entry.freshness_bits, entry.mac_bits)
    add_hex(tree, "link", data, first + entry.freshness_bits + entry.mac_bits, entry.link_bits)
  end
end

local pdu

local function add_held(tree, data, slot)
  local part = tree:add(secoc, data(), slot.message)
  part:add(fields.message, slot.message):set_generated()
  if slot.data_id then
    pdu(part, data, slot)
  else
    part:add(fields.payload, data())
  end
end

-- The PDUs of a container. Returns where those with headers end.
local function unpack_container(tree, data, holds)
  local header, at = holds.header_bytes, 0
  local id_bytes, read = header == 4 and 3 or 4, holds.byte_order == "big" and "uint" or "le_uint"
  for _, slot in ipairs(header == 0 and holds.slots or {}) do
    local bit = slot.update_bit and slot.update_bit + 7 - 2 * (slot.update_bit % 8)
    local is_there = not bit or (bit < 8 * data:len() and read_bits(data, bit, 1) == 1)
    if is_there and has(tree, data, slot.place + slot.room) then
      add_held(tree, data(slot.place, slot.room):tvb(), slot)
    end
  end
  while header > 0 and at + header <= data:len() do
    local id, size = data(at, id_bytes), data(at + id_bytes, header - id_bytes)
    id, size = id[read](id), size[read](size)
    if id == 0 or at + header + size > data:len() then
      break
    end
    for _, slot in ipairs(holds.slots) do
      if slot.place == id and size > 0 then
        add_held(tree, data(at + header, size):tvb(), slot)
      end
    end
    at = at + header + size
  end
  return at
end

-- Returns where the payload ends, or nil.
local function add_payload(tree, data, entry, trailer_bytes)
  local length = entry.dynamic == 1 and math.max(data:len() - trailer_bytes, 0) or entry.length
  if entry.header_bytes > 0 and has(tree, data, entry.header_bytes) then
    length = data(0, entry.header_bytes):uint()
    tree:add(fields.length, data(0, entry.header_bytes))
  end
  if not has(tree, data, entry.header_bytes + length) then
    return nil
  end
  if length > 0 and entry.holds then
    local used = unpack_container(tree, data(entry.header_bytes, length):tvb(), entry.holds)
    local is_padded = entry.dynamic == 1 and entry.header_bytes == 0 and used < length
    length = is_padded and data(used, length - used):bytes():tohex():find("[^0]") and used or length
  elseif length > 0 then
    tree:add(fields.payload, data(entry.header_bytes, length))
  end
  return entry.header_bytes + length
end

function pdu(tree, data, entry)
  local trailer_at = add_payload(tree, data, entry, entry.trailer_bytes)
  if trailer_at then
    add_trailer(tree, data, entry, trailer_at)
  end
  return "secured"
end

-- Key messages

local function add_report_entries(tree, data, at, stop)
  for first = at, stop - 10, 10 do
    local entry = tree:add(secoc, data(first, 10), "Rejections")
    entry:add(fields["report.bus"], data(first, 1))
    entry:add(fields["report.id"], data(first + 1, 4))
    entry:add(fields["report.reason"], data(first + 5, 1))
    entry:add(fields["report.count"], data(first + 6, 4))
  end
end

local function key_message(tree, data)
  local layout = data:len() >= 2 and (KEY_MESSAGES[data(0, 1):uint()] or {})[data(1, 1):uint()]
  if not layout then
    return "unknown key message"
  end
  local name, at, stop = layout[1], 2, data:len() - (layout[2] and TAG_BYTES or 0)
  tree:add(fields["key.version"], data(0, 1))
  tree:add(fields["key.type"], data(1, 1), name)
  for number = 3, #layout do
    local field, size = layout[number][1], layout[number][2]
    if at + size > stop then
      tree:add_proto_expert_info(too_short)
      return name
    end
    tree:add(fields["key." .. field], data(at, size))
    if field == "order" then
      name = name .. " " .. (ORDERS[data(at, 1):uint()] or "")
    end
    at = at + size
  end
  if layout[1] == "REPORT" then
    add_report_entries(tree, data, at, stop)
  elseif stop > at then
    tree:add(fields["key.body"], data(at, stop - at))
  end
  if layout[2] and stop >= at then
    tree:add(fields["key.tag"], data(stop, TAG_BYTES))
  end
  return name
end

-- Transfers. They are put together in the first pass, and kept by the number of their last frame.

local under_way, finished, in_transfer = {}, {}, {}
function secoc.init()
  under_way, finished, in_transfer = {}, {}, {}
end

local function gather(pinfo, line, data, at)
  local transfer = under_way[line]
  if transfer and not pinfo.visited and at < data:len() then
    transfer.bytes:append(data(at):bytes())
    transfer.next = transfer.next + 1
    if transfer.bytes:len() >= transfer.length then
      finished[pinfo.number], under_way[line] = transfer.bytes:subset(0, transfer.length), nil
    end
  end
end

local function begin(pinfo, line, length, first_number, entry)
  if not pinfo.visited then
    local transfer = { bytes = ByteArray.new(), length = length, next = first_number, entry = entry }
    under_way[line] = length > 0 and transfer or nil
  end
end

local function first_segment(tree, data, pinfo, line, is_single)
  local first, bits = 4, is_single and 4 or 12
  if has(tree, data, 2) and read_bits(data, first, bits) == 0 then -- the length follows
    first, bits = first + bits, is_single and 8 or 32
  end
  local at = math.floor((first + bits) / 8)
  if has(tree, data, at) then
    add_number(tree, "segment.length", data, first, bits)
    begin(pinfo, line, read_bits(data, first, bits), 0)
    gather(pinfo, line, data, at)
  end
end

local function segment(tree, data, entry, pinfo, line)
  if not has(tree, data, 1) then
    return "empty"
  end
  local kind = read_bits(data, 0, 4)
  add_number(tree, "segment.kind", data, 0, 4)
  if kind <= 1 then
    first_segment(tree, data, pinfo, line, kind == 0)
  elseif kind == 2 then
    add_number(tree, "segment.number", data, 4, 4)
    if under_way[line] and under_way[line].next % 16 == read_bits(data, 4, 4) then
      gather(pinfo, line, data, 1)
    end
  elseif kind == 3 and has(tree, data, 3) then
    add_number(tree, "segment.status", data, 4, 4)
    add_number(tree, "segment.block", data, 8, 8)
    add_number(tree, "segment.separation", data, 16, 8)
  end
  local whole = finished[pinfo.number] and finished[pinfo.number]:tvb("Transfer")
  if whole then
    return entry.kind == "key" and key_message(tree, whole) or pdu(tree, whole, entry)
  end
  return SEGMENTS[kind] or "unknown segment"
end

local function j1939_packet(tree, data, entry, pinfo, line)
  if entry.announces then
    tree:add(fields["segment.length"], data(1, 2), data(1, 2):le_uint())
    return "announced"
  end
  tree:add(fields["segment.number"], data(0, 1))
  tree:add(fields["segment.data"], data(1))
  if under_way[line] and under_way[line].next == data(0, 1):uint() then
    gather(pinfo, line, data, 1)
  end
  local whole = finished[pinfo.number]
  return whole and pdu(tree, whole:tvb("Transfer"), entry) or "packet"
end

-- Time and syncs

local function time_frame(tree, data, entry)
  tree:add(fields["time.bus"], entry.home):set_generated()
  local kind = has(tree, data, 1) and read_bits(data, 0, 4)
  if not kind then
    return "empty"
  end
  add_number(tree, "time.kind", data, 0, 4)
  if kind == 4 or not TIME_KINDS[kind] or not has(tree, data, 8) then
    return TIME_KINDS[kind] or "unknown time frame"
  elseif kind <= 3 then
    add_hex(tree, "time.nonce", data, 4, 60)
  elseif kind == 5 then
    add_hex(tree, "time.run", data, 4, 60)
  elseif kind <= 7 then
    add_hex(tree, "time.run", data, 4, 4)
    add_number(tree, "period", data, 8, 32)
    add_hex(tree, "mac", data, 40, 24)
  elseif kind == 8 then
    add_number(tree, "time.floor", data, 4, 4)
    add_hex(tree, "mac", data, 8, 56)
  else
    add_number(tree, "period_bits", data, 4, 12)
    add_hex(tree, "mac", data, 16, 48)
  end
  return TIME_KINDS[kind]
end

local function key_sync(tree, data)
  if has(tree, data, 8) then
    add_number(tree, "generation_bits", data, 0, 4)
    add_number(tree, "period_bits", data, 4, 12)
    add_hex(tree, "mac", data, 16, 48)
  end
  return "Sync"
end

local function static_sync(tree, data, entry)
  local counter_bits = entry.trip_bits + entry.reset_bits
  if has(tree, data, math.ceil((counter_bits + entry.mac_bits) / 8)) then
    add_number(tree, "trip", data, 0, math.min(entry.trip_bits, 32))
    add_number(tree, "reset", data, entry.trip_bits, math.min(entry.reset_bits, 32))
    add_hex(tree, "mac", data, counter_bits, entry.mac_bits)
  end
  return "Static sync"
end

local READERS = {
  pdu = pdu,
  payload = function(tree, data, entry) add_payload(tree, data, entry, 0) return "payload" end,
  container = function(tree, data, entry) unpack_container(tree, data, entry.holds) return "container" end,
  companion = function(tree, data, entry) add_trailer(tree, data, entry, 0) return "trailer" end,
  segment = segment,
  key = segment,
  j1939 = j1939_packet,
  time = time_frame,
  ["key sync"] = key_sync,
  ["static sync"] = static_sync,
}

-- Which frame is it?

local function byte_of(id, place)
  return math.floor(id / 256 ^ place) % 256
end

local function with_kind(entry, kind, announces)
  return setmetatable({ kind = kind, announces = announces }, { __index = entry })
end

-- Its part in a J1939 transfer of a secured PGN, and the line between its two addresses.
local function j1939_transfer(bus, id, data, pinfo)
  local line = bus.name .. "/j1939/" .. id % 65536
  if id < EXTENDED or data:len() ~= 8 or pinfo.visited then
    return in_transfer[pinfo.number] and in_transfer[pinfo.number][bus], line
  end
  local entry, control = nil, data(0, 1):uint()
  if byte_of(id, 2) == J1939_CONTROL and (control == J1939_RTS or control == J1939_BAM) then
    local message = bus.transfers[data(5, 3):le_uint() * 256 + byte_of(id, 0)]
    begin(pinfo, line, message and data(1, 2):le_uint() or 0, 1, message)
    entry = message and with_kind(message, "j1939", true)
  elseif byte_of(id, 2) == J1939_DATA and under_way[line] then
    entry = with_kind(under_way[line].entry, "j1939", false)
  end
  if entry then
    in_transfer[pinfo.number] = { [bus] = entry }
  end
  return entry, line
end

local function look_up(bus, id, data, pinfo)
  local priority = math.floor(id / 2 ^ 26) % 8
  local entry = bus.ids[id] or bus.any_destination[id - priority * 2 ^ 26 - byte_of(id, 1) * 256]
  if entry then
    return entry, bus.name .. "/" .. id
  end
  return j1939_transfer(bus, id, data, pinfo)
end

local function possible_buses()
  local name = secoc.prefs.bus ~= "" and secoc.prefs.bus or (interface() and interface().value)
  for _, bus in ipairs(buses) do
    if bus.channel == name or bus.name == name then
      return { bus }
    end
  end
  return buses
end

local function describe(tree, bus, entry)
  tree:add(fields.bus, bus.name):set_generated()
  tree:add(fields.kind, entry.kind):set_generated()
  for _, name in ipairs({ "message", "data_id", "algorithm", "node" }) do
    if entry[name] then
      tree:add(fields[name], entry[name]):set_generated()
    end
  end
  if entry.direction then
    tree:add(fields["key.direction"], entry.direction):set_generated()
  end
end

local function dissect(data, pinfo, root)
  local extended = is_extended().value
  local id = can_id().value + ((extended == true or extended == 1) and EXTENDED or 0)
  for _, bus in ipairs(possible_buses()) do
    local entry, line = look_up(bus, id, data, pinfo)
    if entry then
      local tree = root:add(secoc, data())
      describe(tree, bus, entry)
      local what = READERS[entry.kind](tree, data, entry, pinfo, line)
      pinfo.cols.protocol = "secoc"
      pinfo.cols.info = (entry.message or entry.node or bus.name) .. ": " .. what
      return true
    end
  end
  return false
end

secoc:register_heuristic("can", dissect)
