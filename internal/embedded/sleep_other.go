//go:build !linux

package embedded

import "time"

func preciseSleep() (sleep func(time.Duration), free func()) { return time.Sleep, func() {} }
