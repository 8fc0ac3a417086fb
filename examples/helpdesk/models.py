from django.db import models

from tenuto import Budget, budgets, runs


class Customer(models.Model):
    name = models.CharField(max_length=100)
    token_hash = models.CharField(max_length=64, unique=True)
    api_key = models.CharField(max_length=500)  # Encrypt this in production.
    plan = models.CharField(max_length=5, choices={"basic": "Basic", "pro": "Pro, with refunds"})
    monthly_usd = models.DecimalField(max_digits=8, decimal_places=2, default=20, blank=True)
    is_leaving = models.BooleanField(default=False)

    @property
    def metadata(self) -> dict[str, int]:
        """Marks a run as this customer's. Tenuto needs to know no more than the id."""
        return {"customer": self.pk}

    @property
    def budget(self) -> Budget:
        return Budget(self.monthly_usd, name=f"customer:{self.pk}", per="month")

    def erase(self) -> None:
        """Stop new work first, and drop the row last, so that a failed try can be repeated."""
        self.is_leaving = True
        self.save()
        runs.delete_sync(metadata=self.metadata)
        budgets.delete_sync(self.budget.name)
        self.delete()


class Ticket(models.Model):
    customer = models.ForeignKey(Customer, models.CASCADE, related_name="tickets")
    text = models.TextField()
    refunded = models.BooleanField(default=False)
