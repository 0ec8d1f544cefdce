"""Times ops and models beside their peers."""
