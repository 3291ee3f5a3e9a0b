package embedded

import (
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// preciseSleep returns a function for one goroutine to sleep with, and one that frees it. It uses a timer
// of the kernel's. Go rounds each wait up to a millisecond, so a busy process would sleep for nearly two.
func preciseSleep() (sleep func(time.Duration), free func()) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	if err != nil {
		return time.Sleep, func() {}
	}
	timer := os.NewFile(uintptr(fd), "timer")
	expirations := make([]byte, 8)
	return func(d time.Duration) {
		if d > 0 && unix.TimerfdSettime(fd, 0, &unix.ItimerSpec{Value: unix.NsecToTimespec(d.Nanoseconds())}, nil) == nil {
			_, _ = timer.Read(expirations) // It fails only once it is closed.
		}
	}, func() { timer.Close() }
}
