package demo

import (
	"context"
	"fmt"
)

// fate is what the database holds for one checkout.
type fate struct{ orders, stuck, charges int }

// fateOf finds a checkout by its amount, which no other in the lane has.
func (l *lane) fateOf(ctx context.Context, amount int64) (f fate, err error) {
	err = l.db.QueryRowContext(ctx, `
		SELECT count(*), count(*) FILTER (WHERE status = 'pending'),
		       (SELECT count(*) FROM payments WHERE amount = $1 AND status = 'charged')
		FROM orders WHERE amount = $1`, amount).Scan(&f.orders, &f.stuck, &f.charges)
	return f, err
}

// kind returns one of the audit's verdicts.
func (f fate) kind() string {
	switch {
	case f.orders > 1 || f.charges > 1:
		return "doubled"
	case f.stuck > 0 || f.charges == 0:
		return "lost"
	}
	return correct
}

func (f fate) verdict() string {
	charged := fmt.Sprintf("Charged %d times", f.charges)
	if words := []string{"Never charged", "Charged once", "Charged twice"}; f.charges < len(words) {
		charged = words[f.charges]
	}
	switch {
	case f.kind() == correct:
		return "Nothing was doubled or lost: this checkout was charged once."
	case f.orders > 1 && f.stuck > 0:
		return fmt.Sprintf("%s, and there are %d orders, with %d stuck.", charged, f.orders, f.stuck)
	case f.stuck > 0:
		return charged + ", and the order is stuck."
	}
	return charged + "."
}

// whyResent explains the orders that came of sending a checkout again.
func whyResent(m mode, resends int) string {
	switch {
	case resends == 0:
		return ""
	case m == inMemory:
		return "The checkout then came again, to a worker that had not seen it."
	case resends == 1:
		return "The checkout arrived twice, and nothing remembered the first."
	}
	return fmt.Sprintf("The checkout arrived %d times, and nothing remembered it.", resends+1)
}
