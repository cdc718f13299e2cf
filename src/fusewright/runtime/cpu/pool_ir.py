"""The thread pool and the launch loop, in LLVM IR: a hand-off costs 100 times more in Python.

The caller posts a launch by setting two counts. Every thread claims blocks by lowering
`unclaimed`, and lowers `unfinished` once it has run them. The caller waits for blocks and never
for a thread, so a worker that gets no core delays nothing that it has not claimed.
"""

from __future__ import annotations

POOL_BYTES = 1024

# About 0.1 ms, which spans the gap between two runs from Python.
_SPINS = 4000

_STACK_BYTES = 8 << 20  # panels live on it, and some C libraries give a thread only 128 KB

_PAUSES = {
    "x86_64": ("declare void @llvm.x86.sse2.pause()", "call void @llvm.x86.sse2.pause()"),
    "aarch64": ("declare void @llvm.aarch64.hint(i32)", "call void @llvm.aarch64.hint(i32 1)"),
}

_POOL = """
%Launch = type { ptr, ptr, i64 }  ; function, arguments, blocks
; A count and the threads that sleep on it: count, sleepers, room for a mutex and a condition.
%Gate = type { i64, i64, [15 x i64], [15 x i64] }
%Pool = type { %Gate, %Gate, ptr, i64 }  ; unclaimed, unfinished, launch, threads

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_attr_destroy(ptr)
declare i32 @pthread_detach(ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
DECLARE_PAUSE

define internal void @init_gate(ptr %gate) nounwind {
  %mutex = getelementptr %Gate, ptr %gate, i32 0, i32 2
  %condition = getelementptr %Gate, ptr %gate, i32 0, i32 3
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  ret void
}

define internal i1 @is_open(ptr %gate, i1 %on_zero) nounwind alwaysinline {
  %count = load atomic i64, ptr %gate seq_cst, align 8
  %zero = icmp eq i64 %count, 0
  %open = icmp eq i1 %zero, %on_zero
  ret i1 %open
}

; Returns once the count is zero, or once it is not.
define internal void @await(ptr %gate, i1 %on_zero) nounwind {
entry:
  %sleepers = getelementptr %Gate, ptr %gate, i32 0, i32 1
  %mutex = getelementptr %Gate, ptr %gate, i32 0, i32 2
  %condition = getelementptr %Gate, ptr %gate, i32 0, i32 3
  br label %spin
spin:
  %spins = phi i32 [ 0, %entry ], [ %next, %pause ], [ 0, %get_up ]
  %open = call i1 @is_open(ptr %gate, i1 %on_zero)
  br i1 %open, label %done, label %pause
pause:
  CALL_PAUSE
  %next = add i32 %spins, 1
  %patient = icmp ult i32 %next, SPINS
  br i1 %patient, label %spin, label %lie_down
lie_down:
  call i32 @pthread_mutex_lock(ptr %mutex)
  atomicrmw add ptr %sleepers, i64 1 seq_cst
  %opened = call i1 @is_open(ptr %gate, i1 %on_zero)
  br i1 %opened, label %get_up, label %sleep
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %get_up
get_up:
  atomicrmw sub ptr %sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %mutex)
  ; A worker that woke too late for one launch spins again, to be in time for the next.
  br label %spin
done:
  ret void
}

; A sleeper counts itself before its last look at the count, so one side always sees the other.
define internal void @wake(ptr %gate) nounwind {
  %sleepers = getelementptr %Gate, ptr %gate, i32 0, i32 1
  %asleep = load atomic i64, ptr %sleepers seq_cst, align 8
  %nobody = icmp eq i64 %asleep, 0
  br i1 %nobody, label %done, label %signal
signal:
  %mutex = getelementptr %Gate, ptr %gate, i32 0, i32 2
  %condition = getelementptr %Gate, ptr %gate, i32 0, i32 3
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr %condition)
  br label %done
done:
  ret void
}

; Runs %count of the last %left blocks.
define internal void @run_blocks(ptr %launch, i64 %left, i64 %count) nounwind {
  %fields = load %Launch, ptr %launch
  %function = extractvalue %Launch %fields, 0
  %arguments = extractvalue %Launch %fields, 1
  %blocks = extractvalue %Launch %fields, 2
  %first = sub i64 %blocks, %left
  %end = add i64 %first, %count
  %first32 = trunc i64 %first to i32
  %end32 = trunc i64 %end to i32
  call void %function(ptr %arguments, i32 %first32, i32 %end32)
  ret void
}

; Claims ever smaller chunks until none is left. A claim depends on nothing but the count, and the
; launch is read after it, so a thread that slept through whole launches still claims correctly.
define internal void @drain(ptr %pool) nounwind {
entry:
  %unfinished = getelementptr %Pool, ptr %pool, i32 0, i32 1
  %posted = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %threads_at = getelementptr %Pool, ptr %pool, i32 0, i32 3
  %threads = load i64, ptr %threads_at
  %parts = shl i64 %threads, 1
  br label %look
look:
  %left = load atomic i64, ptr %pool seq_cst, align 8
  %none = icmp eq i64 %left, 0
  br i1 %none, label %done, label %claim
claim:
  %fewer = sub i64 %left, 1
  %share = udiv i64 %fewer, %parts
  %count = add i64 %share, 1
  %rest = sub i64 %left, %count
  %swap = cmpxchg ptr %pool, i64 %left, i64 %rest seq_cst seq_cst
  %won = extractvalue { i64, i1 } %swap, 1
  br i1 %won, label %work, label %look
work:
  %launch = load ptr, ptr %posted
  call void @run_blocks(ptr %launch, i64 %left, i64 %count)
  %before = atomicrmw sub ptr %unfinished, i64 %count seq_cst
  %last = icmp eq i64 %before, %count
  br i1 %last, label %finish, label %look
finish:
  call void @wake(ptr %unfinished)
  br label %done
done:
  ret void
}

define internal ptr @worker(ptr %pool) nounwind {
  br label %again
again:
  call void @await(ptr %pool, i1 false)
  call void @drain(ptr %pool)
  br label %again
}

; Starts the workers of a zeroed pool. If the system refuses one, the others do its share.
define void @start_pool(ptr %pool, i64 %threads) nounwind {
entry:
  %handle_at = alloca ptr
  %attributes = alloca [16 x i64], align 16
  call i32 @pthread_attr_init(ptr %attributes)
  call i32 @pthread_attr_setstacksize(ptr %attributes, i64 STACK_BYTES)
  %unfinished = getelementptr %Pool, ptr %pool, i32 0, i32 1
  %threads_at = getelementptr %Pool, ptr %pool, i32 0, i32 3
  call void @init_gate(ptr %pool)
  call void @init_gate(ptr %unfinished)
  store i64 %threads, ptr %threads_at
  br label %test
test:
  %started = phi i64 [ 1, %entry ], [ %next, %detach ]
  %more = icmp ult i64 %started, %threads
  br i1 %more, label %create, label %done
create:
  %status = call i32 @pthread_create(ptr %handle_at, ptr %attributes, ptr @worker, ptr %pool)
  %created = icmp eq i32 %status, 0
  br i1 %created, label %detach, label %done
detach:
  %handle = load ptr, ptr %handle_at
  call i32 @pthread_detach(ptr %handle)
  %next = add i64 %started, 1
  br label %test
done:
  call i32 @pthread_attr_destroy(ptr %attributes)
  ret void
}

; No launch begins once the byte at %stop, if there is one, is set.
define void @run_launches(ptr %pool, ptr %launches, i64 %count, ptr %stop) nounwind {
entry:
  %unfinished = getelementptr %Pool, ptr %pool, i32 0, i32 1
  %posted = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %threads_at = getelementptr %Pool, ptr %pool, i32 0, i32 3
  %threads = load i64, ptr %threads_at
  %no_workers = icmp eq i64 %threads, 1
  br label %test
test:
  %place = phi i64 [ 0, %entry ], [ %next, %alone ], [ %next, %together ]
  %more = icmp ult i64 %place, %count
  br i1 %more, label %ask, label %done
ask:
  %unstoppable = icmp eq ptr %stop, null
  br i1 %unstoppable, label %choose, label %look
look:
  %signal = load atomic i8, ptr %stop monotonic, align 1
  %going = icmp eq i8 %signal, 0
  br i1 %going, label %choose, label %done
choose:
  %next = add i64 %place, 1
  %launch = getelementptr %Launch, ptr %launches, i64 %place
  %blocks_at = getelementptr %Launch, ptr %launch, i32 0, i32 2
  %blocks = load i64, ptr %blocks_at
  %single = icmp ule i64 %blocks, 1
  %serial = or i1 %single, %no_workers
  br i1 %serial, label %alone, label %together
alone:
  call void @run_blocks(ptr %launch, i64 %blocks, i64 %blocks)
  br label %test
together:
  store ptr %launch, ptr %posted
  store atomic i64 %blocks, ptr %unfinished seq_cst, align 8
  store atomic i64 %blocks, ptr %pool seq_cst, align 8
  call void @wake(ptr %pool)
  call void @drain(ptr %pool)
  call void @await(ptr %unfinished, i1 true)
  br label %test
done:
  ret void
}
"""


def pool_ir(triple: str) -> str:
    architecture = triple.split("-")[0].replace("arm64", "aarch64")
    declaration, call = _PAUSES.get(architecture, ("", ""))
    text = _POOL.replace("DECLARE_PAUSE", declaration).replace("CALL_PAUSE", call)
    return text.replace("SPINS", str(_SPINS)).replace("STACK_BYTES", str(_STACK_BYTES))
