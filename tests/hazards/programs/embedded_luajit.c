// A LuaJIT library calls C from compiled traces, calls back, yields, and throws through C frames.
// flags: -rdynamic -l:libluajit-5.1.so.2
// partly: the runtime and its traces are left alone
#include "hazard.h"

typedef struct lua_State lua_State;
lua_State *luaL_newstate(void);
void luaL_openlibs(lua_State *), lua_pushnumber(lua_State *, double);
void lua_pushcclosure(lua_State *, int (*)(lua_State *), int);
void lua_pushvalue(lua_State *, int), lua_settop(lua_State *, int);
int luaL_loadstring(lua_State *, const char *), luaL_error(lua_State *, const char *, ...);
int lua_pcall(lua_State *, int, int, int);
double lua_tonumber(lua_State *, int);

static const char SCRIPT[] =
    "local checked, ffi = ..., require 'ffi'\n"
    "ffi.cdef 'uint32_t foreign(uint32_t); uint32_t calling(uint32_t (*)(uint32_t), uint32_t);'\n"
    "local back = ffi.cast('uint32_t (*)(uint32_t)', function(n) return checked(n, 0) end)\n"
    "return function(n, rare)\n"
    "  for _ = 1, 4 do n = ffi.C.foreign(n) end\n"
    "  if rare == 1 then n = ffi.C.calling(back, n) end\n"
    "  if rare == 2 then n = coroutine.wrap(function() coroutine.yield(checked(n, 0)) end)() end\n"
    "  if rare == 3 then jit.flush() end\n"
    "  if rare == 4 then return n + #select(2, pcall(checked, n, rare)) end\n"
    "  return checked(n, rare)\n"
    "end";

static lua_State *lua;

uint32_t foreign(uint32_t n) {
    // Enough work in C that the process is not declined for running mostly generated code.
    for (int round = 0; round < 32; round++) n = ordinary(n);
    // LuaJIT's interpreter and its traces convert larger numbers differently.
    return n >> 2;
}

uint32_t calling(uint32_t (*back)(uint32_t), uint32_t n) { return foreign(back(n)); }

static int checked(lua_State *state) {
    uint32_t n = foreign(lua_tonumber(state, 1));
    if (lua_tonumber(state, 2) >= 4) luaL_error(state, "refused %d", (int)n);
    lua_pushnumber(state, n);
    return 1;
}

void setup(void) {
    lua = luaL_newstate();
    luaL_openlibs(lua);
    CHECK(luaL_loadstring(lua, SCRIPT) == 0);
    lua_pushcclosure(lua, checked, 0);
    CHECK(lua_pcall(lua, 1, 1, 0) == 0);
}

uint64_t step(uint64_t i, unsigned rare) {
    lua_pushvalue(lua, 1);
    lua_pushnumber(lua, (uint32_t)i);
    lua_pushnumber(lua, rare);
    int failed = lua_pcall(lua, 2, 1, 0);
    CHECK(!failed == (rare <= 4));
    uint64_t value = lua_tonumber(lua, -1);
    lua_settop(lua, 1);
    return value + failed;
}
