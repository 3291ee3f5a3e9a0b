package postgres

import "fmt"

// IsFinal reports whether waiting cannot mend an error that was met at the start.
func IsFinal(err error) bool { return IsRefused(err) || !IsTransient(err) }

// ExplainSetting names the setting in an error that means that the database is away, and says what to try.
func ExplainSetting(err error) error {
	if IsTransient(err) {
		return fmt.Errorf("DATABASE_URL: %w", Explain(err))
	}
	return err
}
