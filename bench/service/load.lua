-- For wrk: each route in turn, among many health checks.
local requests, turn = {}, 0

function init()
  local product = '{"name":"a product","tags":["one","two","three"],"price":4.99}'
  local body = "[" .. string.rep(product .. ",", 60000) .. product .. "]"
  requests[1] = wrk.format("POST", "/import", { ["Content-Type"] = "application/json" }, body)
  for _, path in ipairs({ "/catalog", "/login", "/best-seller", "/shipping" }) do
    for _ = 1, 10 do table.insert(requests, wrk.format("GET", "/health")) end
    table.insert(requests, wrk.format("GET", path))
  end
end

function request()
  turn = turn % #requests + 1
  return requests[turn]
end
